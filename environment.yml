# Everything that builds, runs, tests and lints Palmette. ./run creates it on first use.
name: palmette
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Toolchain
  - clangxx=22
  - clang-tools=22
  - compiler-rt=22
  - lld=22
  - cmake=4
  - ninja=1
  - ccache=4
  - pkg-config
  # The library and the command
  - pytorch-cpu=2.14
  - libhwy=1.4
  - cli11=2
  - nlohmann_json=3.12
  - tomlplusplus=3
  - fmt=12
  - pcre2=10
  - libutf8proc=2.11
  - icu=78
  - libarchive=3
  - libparquet=25
  - hdf5=1.14
  - libmatio=1.5
  - libpng=1.6
  - libjpeg-turbo=3
  - libexif=0.6
  - libcurl=8
  - openssl
  - zlib=1
  - openmpi=5
  - cpp-httplib=0.43
  # The Python module, tests, lint and benchmarks
  - python=3.13
  - pybind11=3
  - scikit-build-core=1
  - python-build=1
  - pip
  - tqdm=4
  - gtest=1
  - transformers=5
  - accelerate=1
  - peft
  - openai=2
  - pillow
  - pyarrow-core
  - lightning=2
  - pytest
  - pytest-xdist
  - ruff
  - mypy
