"""Checkpoints and fitted probes to ONNX."""
