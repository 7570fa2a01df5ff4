"""The Jacobian lens: fitted from a server's gradients, kept in TransformerLens's file, and read as a program."""

from omni.interop.jacobian_lens.lens import JacobianLens

__all__ = ["JacobianLens"]
