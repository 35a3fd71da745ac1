#!/usr/bin/env bash
# Prints the path of Apache Arrow's Parquet library, or nothing. It looks in the folder $FLASHTAPE_ARROW alone if that is
# set. Otherwise it looks for a pyarrow package, which has the libraries and their headers, and then in the system.
shopt -s nullglob
folders=(~/.local/share/flashtape/pyarrow {"${VIRTUAL_ENV:-/usr/local}",~/.local,/usr/local}/lib/python3*/*-packages/pyarrow
  ~/.pyenv/versions/*/lib/python3*/site-packages/pyarrow /usr/{local/,}lib{,64,/*-linux-gnu})
[[ -z ${FLASHTAPE_ARROW:-} ]] || folders=("$FLASHTAPE_ARROW"{,/pyarrow,/lib})
for folder in "${folders[@]}"; do
  for library in "$folder"/libparquet.so.*; do
    for headers in "$folder"/{,../,../../}include; do
      [[ ! -f $headers/parquet/arrow/reader.h ]] || { echo "$library"; exit; }
    done
  done
done
