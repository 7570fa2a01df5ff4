"""Images, sound and video, from a chat's content parts to pixels and samples. No torch.

Whatever is wrong with the input is a `ValueError` that names the cause.
"""
