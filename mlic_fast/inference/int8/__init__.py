"""Turning a converted backbone into one that computes in 8 bits.

- Convolutions take and give bytes, with ranges that calibration fixes, and are quantized only where
  they are most of the work. Matrix products find their input's range anew for each image.
- Each channel has a scale of its own, the square root of its range, which is folded into the
  weights on both sides.
- Weights are rounded a column at a time, and later columns make up for the error. This is GPTQ
  (Frantar and others, 2023).
- Weights stay within ±64, so a processor without VNNI never saturates, and one file suits both.

ONNX Runtime's own quantiser has neither such scales nor such rounding, and loses more.
"""
