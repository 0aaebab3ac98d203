"""CSI-based positioning: train, evaluate and serve models that locate users from their CSI."""
