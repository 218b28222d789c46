# The job of the GDSL-UL/sat_cnn notebook: a 16×16×4 chip around each British postcode.
#   chipmill run configs/notebook.yaml
#   chipmill export out/postcodes.zarr out/postcodes.npz
# Paths are relative to this file, and flags override any key.

# Columns PCDS, SEQ, UTM_X, UTM_Y, TCI_FILENAME. Coordinates are in each row's own tile's CRS.
points: ../data/postcodes.csv
out: ../out/postcodes.zarr
# If the tiles have moved since the table was made, say where they are now:
# scenes: /archive/sentinel-2

size: 16
bands: [B08, B04, B03, B02]
percentile: 99.5 # of the vegetation pixels of each scene
factor: 3 # headroom for the visible bands, where roofs outshine plants

# The notebook's exact tensors, for models already trained on them. For new work remove this line:
# chips are then centred on their points, and newer products' offsets are applied.
compat: notebook
