#!/usr/bin/env bash
# write_version2.sh PREFIX: records how be7c9c3 wrote version2/. PREFIX is where that release is installed.
# Checkpoints store the path of their data, so the work is done in /data, which must not exist yet.
set -euo pipefail
prefix=$(readlink -f "$1")
here=$(dirname "$(readlink -f "$0")")
mkdir /data /data/counter
trap 'rm -r /data' EXIT
cd /data
cp -r "$here"/version2/{texts,pairs.jsonl} .
for _ in {1..500}; do cat texts/mill.txt; done >long.txt
common=(--device cpu --threads 1 --json)
flashtape() { "$prefix/bin/flashtape" "$@" "${common[@]}"; }

small=(--depth 2 --width 16 --heads 2 --hidden 24 --context 16 --batch 4 --vocab 280 --warmup 5)
half=(--steps 60 --stop-at 30 --log-every 5)
flashtape train --preset modern "${small[@]}" "${half[@]}" --eval-every 20 --data texts/{mill,orchard}.txt --out modern
flashtape train --preset speedrun --depth 2 --width 8 --heads 1 --hidden 16 --context 16 --batch 4 --vocab 280 \
  --warmup 5 "${half[@]}" --data texts --out speedrun
chats=(--data pairs.jsonl --context 64 --batch 1 --eval-every 20)
flashtape train --init modern/best "${chats[@]}" "${half[@]}" --lora 2 --chat-format chatml --out lora
flashtape train --init modern/best "${chats[@]}" "${half[@]}" --chat-format plain --out plain

# This run has corrected its length by the time that it is stopped.
timeout --preserve-status -s USR1 1.2 "$prefix/bin/flashtape" train --preset modern "${small[@]}" --minutes 0.04 \
  --log-every 200 --eval-every 0 --data long.txt --out timed "${common[@]}"
grep -q '"stretches": \[[0-9]' timed/resolved-config.json

cat >counter/main.cpp <<CPP
#include <flashtape/program.h>
#include <iostream>
#include "$here/counting_task.h"
int main(int argc, char** argv) {
  if (argc > 2) return ft::program_main(argc, argv, test::counting_task());
  const char* before = "[";
  for (const int id : test::sample_of_counter(argv[1])) std::cout << std::exchange(before, ",") << id;
  std::cout << "]\n";
}
CPP
cat >counter/CMakeLists.txt <<CMAKE
cmake_minimum_required(VERSION 3.25)
project(counter LANGUAGES CXX)
find_package(flashtape REQUIRED)
add_executable(counter main.cpp)
target_link_libraries(counter PRIVATE flashtape::program)
CMAKE
cmake -S counter -B counter -DCMAKE_PREFIX_PATH="$prefix" && cmake --build counter
counter/counter train --stop-at 30 --out task "${common[@]}"
counter/counter task >task-sample.jsonl

rm -f ./*/events.*
for run in modern speedrun lora plain timed task; do
  cp -r $run resumed
  if [[ $run == task ]]; then
    counter/counter train --out resumed --resume "${common[@]}"
  elif [[ $run == timed ]]; then # Over thousands of steps, another processor's rounding would grow too large.
    step=$(tail -n 1 timed/metrics.jsonl | grep -oP '"step":\K[0-9]+')
    flashtape train --out resumed --resume --log-every 5 --stop-at $((step + 30))
  else
    flashtape train --out resumed --resume
  fi >$run-resumed.jsonl
  rm -r resumed
  [[ $run == task ]] || flashtape sample --model $run --prompt "The mill" --tokens 24 --seed 1 >$run-sample.jsonl
done
rm -r counter long.txt
cp -r . "$here/version2"
