"""The base station: LabVIEW's TCP feed of CSI, the TCP-to-ZMQ bridge, and its client."""
