"""Images, video and audio for any of transformers' multimodal models, through its own processor and encoders."""
