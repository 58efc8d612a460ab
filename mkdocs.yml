site_name: Inferry
site_description: An inference server and library that runs transformers fast on a CPU
site_dir: build/site
use_directory_urls: false
strict: true

theme:
  name: readthedocs
  highlightjs: false  # it would be fetched from a CDN
  navigation_depth: 2
  sticky_navigation: false  # it would scroll the search box out of sight
hooks: [scripts/site_hooks.py]
extra_css: [site.css, highlight.css]
markdown_extensions:
  - codehilite: {guess_lang: false}
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

# The README's table lists the same pages, in the same order.
nav:
  - Overview: index.md
  - Start:
      - quickstart.md
      - install.md
      - models.md
  - Guides:
      - guide-chat.md
      - guide-search.md
      - guide-transcription.md
      - guide-classifier.md
      - frameworks.md
  - Moving from:
      - Ollama: ollama.md
      - llama.cpp: llama-cpp.md
      - vLLM: vllm.md
      - Text Embeddings Inference: tei.md
      - Triton: triton.md
      - TF Serving and TorchServe: tfserving-torchserve.md
      - service-streamer: service-streamer.md
      - FastDeploy: fastdeploy.md
      - EET: eet.md
  - Tasks:
      - generation.md
      - tools.md
      - encoders.md
      - images.md
      - speech.md
      - files.md
      - batching.md
  - Models and speed:
      - quantization.md
      - lora.md
      - speculation.md
      - runtimes.md
      - trees.md
      - gpu.md
  - Serving:
      - server.md
      - loading.md
      - object-stores.md
      - sharing.md
      - console.md
      - spool.md
  - Production:
      - access.md
      - monitoring.md
      - deploy.md
      - rollout.md
      - redis.md
      - ray.md
  - Reference:
      - api.md
      - apis.md
      - fields.md
      - limits.md
      - performance.md
      - upgrading.md
  - Internals:
      - architecture.md
      - extending.md
      - developing.md
