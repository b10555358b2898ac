"""The errors of a server. A message never contains the API key."""

from ..errors import FactlabError


class EndpointError(FactlabError):
    """A server cannot be reached, rejects a request, or cannot give trustworthy scores."""

    def __init__(self, message: str, status_code: int | None = None) -> None:
        super().__init__(message)
        self.status_code = status_code  # None unless the cause is an HTTP error

    @property
    def is_unsupported_route(self) -> bool:
        return self.status_code in (404, 405, 501)

    @property
    def is_rejected_body(self) -> bool:
        return self.status_code in (400, 422)


class TokenizerMismatchError(EndpointError):
    """A server reads the token ids of a tokenizer as another text."""
