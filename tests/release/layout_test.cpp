// Programs initialise the public structs by position, so a released member keeps its place, and new members
// go after it. Each line below lists a struct's members as the first release had them. Never change a line.
#include <array>

#include "support.h"

using namespace test;

namespace {

// Whether these are the first members of the struct, in this order and with no other between them.
template <class Struct, class... Members>
bool are_first(const Struct& whole, const Members&... members) {
  // A small member could hide in the padding between two others, but it would shift this initialiser.
  static_assert(requires { Struct{members...}; });
  auto next = reinterpret_cast<uintptr_t>(&whole);
  const auto follows = [&]<class Member>(const Member& member) {
    const uintptr_t expected = (next + alignof(Member) - 1) / alignof(Member) * alignof(Member);
    next = expected + sizeof(Member);
    return reinterpret_cast<uintptr_t>(&member) == expected;
  };
  return (follows(members) && ...);
}

template <class... Values>
bool count_from_zero(Values... values) {
  int next = 0;
  return ((static_cast<int>(values) == next++) && ...);
}

// Only the members' addresses are used, so the struct `s` is never constructed.
#define CHECK_MEMBERS(Struct, ...)                              \
  do {                                                          \
    alignas(Struct) std::array<std::byte, sizeof(Struct)> at{}; \
    const Struct& s = *reinterpret_cast<Struct*>(at.data());    \
    CHECK_MESSAGE(are_first(s, __VA_ARGS__), #Struct);          \
  } while (false)

}  // namespace

TEST_CASE("release: the members of public structs keep their names and their order") {
  CHECK_MEMBERS(memory::Usage, s.live, s.peak, s.reserved, s.live_by_role, s.peak_by_role);
  CHECK_MEMBERS(memory::Holding, s.scope, s.role, s.bytes);
  CHECK_MEMBERS(memory::DebugOptions, s.poison, s.isolate);
  CHECK_MEMBERS(random::State, s.seed, s.step, s.op, s.first_sequence, s.variant);
  CHECK_MEMBERS(random::Stream, s.key, s.step);
  CHECK_MEMBERS(OpEvent, s.op, s.backward, s.on_tape, s.read, s.written, s.saved, s.in_place, s.scope,
                s.flops);
  CHECK_MEMBERS(Parameters::Entry, s.name, s.var, s.master, s.kind, s.offset);
  CHECK_MEMBERS(Parameters::Flat, s.master, s.value, s.grad, s.linear_elements, s.matrix_elements);
  CHECK_MEMBERS(Saved, s.name, s.tensor);
  CHECK_MEMBERS(GradTarget, s.tensor, s.accumulate);

  CHECK_MEMBERS(Window, s.left, s.right);
  CHECK_MEMBERS(Part, s.first_query, s.first_key, s.queries, s.keys);
  CHECK_MEMBERS(AttentionOptions, s.causal, s.scale, s.window, s.mask, s.bias, s.alibi_slopes, s.softcap,
                s.dropout, s.backend, s.query_sequences, s.key_sequences, s.part);
  CHECK_MEMBERS(AttentionState, s.o, s.m, s.l, s.dropout);
  CHECK_MEMBERS(AttentionGradients, s.dq, s.dk, s.dv, s.dbias);
  CHECK_MEMBERS(KvCacheOptions, s.layers, s.sequences, s.kv_heads, s.dim, s.capacity, s.page_size, s.pages,
                s.dtype, s.device);
  CHECK_MEMBERS(Band, s.lower, s.upper);

  CHECK_MEMBERS(SamplingOptions, s.tokens, s.temperature, s.top_k, s.top_p, s.seed, s.stop_token, s.vocab,
                s.on_token);
  CHECK_MEMBERS(Reading, s.document_start, s.positions, s.attention);
  CHECK_MEMBERS(GptConfig, s.layers, s.heads, s.width, s.context, s.vocab, s.bias, s.dropout, s.attention,
                s.recompute, s.form, s.hidden, s.tied, s.norm_epsilon, s.erf_gelu, s.kv_heads, s.head_size,
                s.rope_theta);
  CHECK_MEMBERS(NormOptions, s.rms, s.bias, s.epsilon);
  CHECK_MEMBERS(LoadOptions, s.device, s.dtype, s.attention, s.dropout, s.recompute, s.with_tokenizer);
  CHECK_MEMBERS(Safetensors, s.tensors, s.metadata, s.checksummed);
  CHECK_MEMBERS(SafetensorsFile::Entry, s.shape, s.dtype, s.wide, s.begin, s.end);
  CHECK_MEMBERS(SavedModel, s.model, s.tokenizer);

  CHECK_MEMBERS(OptimizerOptions, s.learning_rate, s.beta1, s.beta2, s.epsilon, s.weight_decay, s.clip,
                s.muon, s.muon_momentum, s.muon_scale, s.group, s.shard);
  CHECK_MEMBERS(TrainOptions, s.steps, s.batch, s.accumulate, s.context, s.optimizer, s.warmup_steps,
                s.final_rate_fraction, s.eval_every, s.log_every, s.seed, s.document_start, s.graph, s.ring);
  CHECK_MEMBERS(TrainReport, s.step, s.train_loss, s.val_loss, s.learning_rate, s.gradient_norm,
                s.tokens_per_s, s.seconds_left, s.peak_bytes);
  CHECK_MEMBERS(Evaluation, s.loss, s.tokens, s.done);
  CHECK_MEMBERS(EvaluateOptions, s.batch, s.context, s.most_windows, s.on_progress, s.document_start,
                s.group);
  CHECK_MEMBERS(Batch, s.inputs, s.targets);
  CHECK_MEMBERS(TextOptions, s.encoding, s.text_field);
  CHECK_MEMBERS(Ring::Run, s.begin, s.end);
  CHECK_MEMBERS(RunHooks, s.on_note, s.on_report, s.on_evaluation, s.should_stop);
  CHECK_MEMBERS(RunSummary, s.last, s.best_val_loss, s.best_step, s.finished);
  CHECK_MEMBERS(Settings::Compute, s.device, s.dtype);
  CHECK_MEMBERS(Settings, s.data, s.val_data, s.out, s.init, s.tokenizer, s.encoding, s.text_field, s.preset,
                s.form, s.layers, s.heads, s.kv_heads, s.width, s.hidden, s.context, s.vocab, s.bias, s.tied,
                s.rope_theta, s.dropout, s.attention, s.recompute, s.optimizer, s.pack, s.steps, s.batch,
                s.accumulate, s.warmup, s.eval_every, s.checkpoint_every, s.log_every, s.learning_rate,
                s.final_rate_fraction, s.beta1, s.beta2, s.weight_decay, s.clip, s.muon_scale, s.device,
                s.dtype, s.memory_limit, s.threads, s.ring, s.seed, s.deterministic, s.graph, s.shard);

  CHECK_MEMBERS(ComparisonRow, s.context, s.attention, s.recompute, s.step, s.planned_peak_bytes,
                s.gradient_difference, s.largest_gradient);
  CHECK_MEMBERS(Comparison, s.setup, s.contexts, s.attentions, s.recomputes, s.data_names, s.device,
                s.limit_bytes, s.rows);
  CHECK_MEMBERS(AttentionSetup, s.shape, s.options, s.device, s.dtype, s.calls, s.kv_heads);
  CHECK_MEMBERS(AttentionMeasurement, s.backend, s.forward_ms, s.backward_ms, s.quantize_ms);
  CHECK_MEMBERS(OpRecord, s.op, s.scope, s.backward, s.result, s.bytes, s.flops, s.live, s.start_ms, s.ms);
  CHECK_MEMBERS(StepSetup, s.model, s.training, s.device, s.dtype, s.data, s.warmup_seconds, s.repeats,
                s.keep_gradients);
  CHECK_MEMBERS(SavedTensor, s.op, s.scope, s.name, s.shape, s.bytes);
  CHECK_MEMBERS(StepMeasurement, s.loss, s.gradients, s.ops, s.saved, s.first_step_s, s.attention_saved_bytes,
                s.saved_bytes, s.logit_bytes, s.model_bytes, s.peak_bytes, s.reserved_bytes, s.step_ms);
  CHECK_MEMBERS(OpTime, s.op, s.backward, s.calls, s.ms, s.floor_ms);
}

TEST_CASE("release: public enumerations keep their values") {
  CHECK(count_from_zero(Device::cpu, Device::cuda));
  CHECK(count_from_zero(DType::f32, DType::bf16, DType::f16, DType::f64, DType::i32, DType::boolean));
  CHECK(count_from_zero(Role::parameter, Role::gradient, Role::optimizer, Role::saved, Role::temporary));
  CHECK(count_from_zero(Parameters::Kind::linear, Parameters::Kind::table, Parameters::Kind::vector));
  CHECK(count_from_zero(Backend::fused, Backend::unfused, Backend::tiled, Backend::flash2, Backend::flash3,
                        Backend::flash3_fp8));
  CHECK(count_from_zero(Causal::none, Causal::bottom_right, Causal::top_left));
  CHECK(count_from_zero(Form::gpt2, Form::llama));
  CHECK(count_from_zero(Recompute::none, Recompute::qkv, Recompute::block));
  CHECK(count_from_zero(Start::fresh, Start::overwrite, Start::resume));
}
