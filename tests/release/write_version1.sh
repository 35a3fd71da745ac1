#!/usr/bin/env bash
# write_files.sh PROGRAM: records how the first release (f8126b2) wrote files/. PROGRAM must be that release's.
# Checkpoints store the path of their data, so the work is done in /data, which must not exist yet.
set -euo pipefail
program=$(readlink -f "$1")
files=$(dirname "$(readlink -f "$0")")/files
mkdir /data
trap 'rm -r /data' EXIT
cd /data
cp "$files/harbour.txt" .
flashtape() { "$program" "$@" --device cpu --threads 1 --json; }

flashtape tokenize --tokenizer bpe --vocab 280 --data harbour.txt --out harbour.bin
recipe=(--heads 2 --context 16 --batch 4 --steps 60 --warmup 5 --lr 1e-2 --eval-every 20 --log-every 5)
flashtape train "${recipe[@]}" --layers 2 --width 16 --data harbour.txt --bias --dropout 0.1 --stop-at 30 --out gpt2
flashtape train "${recipe[@]}" --layers 2 --width 16 --data harbour.bin --form llama --kv-heads 1 --hidden 24 \
  --no-tied --rope-theta 500 --optimizer muon --accumulate 2 --pack --seed 3 --stop-at 30 --out llama

# This release also trained on a held-out file that lay in the data's folder. Such a run must still resume.
mkdir split
head -n 17 harbour.txt >split/train.txt
tail -n +18 harbour.txt >split/val.txt
flashtape train "${recipe[@]}" --layers 1 --width 8 --data split --val-data split/val.txt --stop-at 30 --out overlap

for run in gpt2 llama overlap; do
  rm $run/events.*
  flashtape sample --model $run --prompt "The ferry" --tokens 24 --seed 1 >$run-sample.jsonl
  flashtape eval --model $run/best --data harbour.txt >$run-best.jsonl
  cp -r $run resumed
  flashtape train --out resumed --resume >$run-resumed.jsonl
  rm -r resumed
done
cp -r . "$files"
