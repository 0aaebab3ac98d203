"""The simulated base station: the radio channel, its impairments, and LabVIEW's CSI feed."""
