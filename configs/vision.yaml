# Questions about images and video: python launch.py --config configs/vision.yaml
model: HuggingFaceTB/SmolVLM-256M-Instruct
encoder_cache_mb: 256    # 144 KB a tile in float32; an image is up to 17 tiles
max_media_items: 16
allowed_media_hosts: []  # only data: URLs are read until a host is listed
