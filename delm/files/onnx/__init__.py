"""A fitted network as one ONNX file of standard operators."""
