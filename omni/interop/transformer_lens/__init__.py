"""TransformerLens on a running server. It needs the extra `transformer-lens`."""

from omni.interop.transformer_lens.bridge import ServerBridge, boot
from omni.interop.transformer_lens.driver import ServerDriver

__all__ = ["ServerBridge", "ServerDriver", "boot"]
