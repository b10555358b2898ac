"""The sections of a report. To add one, subclass `base.ReportSection` and list it in `registry.SECTIONS`."""
