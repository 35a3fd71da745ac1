#!/usr/bin/env bash
# fuzz.sh [SECONDS [READER...]]: runs libFuzzer under ASan and UBSan on each reader. It needs clang and its OpenMP.
set -euo pipefail
cd "$(dirname "$0")/../.."
build=build-fuzz
flags=(-O1 -g1 '-fsanitize=address,undefined' -fno-sanitize-recover=all)
cmake -S . -B $build -DCMAKE_CXX_COMPILER=clang++ -DFLASHTAPE_CUDA=OFF -DFLASHTAPE_MPI=OFF -DFLASHTAPE_PROGRAM=OFF \
  -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="${flags[*]} -fsanitize=fuzzer-no-link" >/dev/null
cmake --build $build --parallel "$(nproc)" >/dev/null
clang++ -std=c++20 "${flags[@]}" -fsanitize=fuzzer -fopenmp -DFLASHTAPE_WITH_LIBCSV=1 -Itests -I$build/{include,forwarding} tests/fuzz/{fuzzer,readers}.cpp \
  $build/libflashtape{,_engine}.a -lpcre2-8 -lutf8proc -larchive -lz -lcsv -lcurl -lcrypto -o $build/fuzzer

scratch=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$scratch"' EXIT
readers=("${@:2}")
((${#readers[@]})) || readers=(safetensors tokenizer config companions tokens chats array csv template adapter)
for reader in "${readers[@]}"; do
  mkdir -p $build/corpus/"$reader" "$scratch/$reader"
  echo "== $reader"
  OMP_NUM_THREADS=1 READER=$reader SCRATCH=$scratch/$reader CORPUS=$build/corpus/$reader $build/fuzzer \
    -max_total_time="${1:-600}" -timeout=30 -verbosity=0 -print_funcs=0 -print_final_stats=1 -artifact_prefix=$build/ $build/corpus/"$reader"
done
