# Readers of Palmette's output whose packages clash with torch's. `./run test` creates it on first use.
name: palmette-readers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - tensorboard=2
