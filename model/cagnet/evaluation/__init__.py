"""The mAP and METEOR of DenseCap (Johnson, Karpathy and Fei-Fei, 2016), which both papers use."""
