# Other programs that run Palmette's models. `./run test` creates it on first use.
name: palmette-runtimes
channels:
  - conda-forge
  - nodefaults
dependencies:
  - llama.cpp=9222=cpu*
  - python=3.13
  - gguf=0.17
  - pytorch-cpu=2.14
  - transformers=5
  - accelerate=1
  - peft
  - pip
  - pip:
      - lm-eval==0.4.13
      - compressed-tensors==0.21.0
