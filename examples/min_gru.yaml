# The tiny recipe, with the memory of min_gru.py in place of DSRN and MoDA.
base: tiny
model:
  dsrn: null
  moda: null
  memories:
    gru: {file: min_gru.py, stride: 2, width: 64}
