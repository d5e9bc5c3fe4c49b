"""Lets `torch.jit.script` take the native modules, by giving it simpler ones in their place."""

from fbgemm_jit.embedding.scripted.swap import prepare

__all__ = ["prepare"]
