"""Exporting a fitted network as one ONNX file that uses only standard operators."""
