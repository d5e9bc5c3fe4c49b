"""TorchRec programs that run unchanged on the FBGEMM wheel and on this package."""
