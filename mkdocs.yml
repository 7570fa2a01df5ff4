site_name: omni-serve
site_description: A model server that streams each request's hidden states
site_dir: build/site
strict: true
use_directory_urls: false # so that the pages also open from a folder, with no web server
exclude_docs: "*.py*"
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # the theme's own fonts come from another site
  features: [navigation.sections, navigation.footer, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            preload_modules: [scheduling] # omni.Capture is defined there
            separate_signature: true
            show_bases: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
  - Guides:
      - Train on hidden states: guides/training.md
      - Reinforcement learning: guides/reinforcement.md
      - Study a model: guides/interpretability.md
      - Monitor and steer: guides/monitoring.md
      - Build a speech pipeline: guides/speech.md
      - Operate a server: guides/operating.md
  - Hidden states:
      - Sites and features: sites.md
      - Steering and the lens: steering.md
      - Programs: programs.md
      - Gradients: gradients.md
      - TransformerLens: transformer-lens.md
      - Monitors: monitors.md
      - Harvests: harvest.md
  - Requests:
      - Python API: python.md
      - HTTP: http.md
      - Responses and Messages: responses.md
      - Chats: chat.md
      - Constraints: constraints.md
      - Media: media.md
  - Pipelines:
      - Pipelines: pipelines.md
      - Speech models: speech.md
      - Live conversation: realtime.md
      - Qwen's omni models: qwen3-omni.md
  - Serving:
      - Operations: operations.md
      - Teams: teams.md
      - Models: models.md
      - Classifiers and rerankers: classifiers.md
      - Encoder-decoders: encoder-decoders.md
      - Weights: weights.md
      - GGUF files: gguf.md
      - Drafts: drafts.md
      - GPU: gpu.md
      - Scaling: scaling.md
      - Performance: performance.md
  - Reference:
      - Options and flags: options.md
      - Public names: reference.md
      - Glossary: glossary.md
      - Protocol: protocol.md
  - Internals:
      - Architecture: architecture.md
      - Kernels: kernels.md
