// The checks of lesson 8's exercises. They use dry runs, and need no GPU.
#pragma once

inline std::string check_model_bytes() {
  for (const char* preset : {"gpt2", "small"}) {
    const ft::StepSetup step = race_step(ft::Preset(preset));
    const int64_t parameters = parameters_in(step);
    const auto for_each_parameter = [&](auto bytes) {
      return std::round(static_cast<double>(bytes) / static_cast<double>(parameters) * 10) / 10;
    };
    expect("the bytes of each parameter", {for_each_parameter(model_bytes(parameters))},
           {for_each_parameter(planned(step).model_bytes)},
           {{{16}, "Two bytes are missing. There are two copies of each weight, and the gradient is an f32."},
            {{14}, "Four bytes are missing. Count the f32 master weight, and both of AdamW's averages."}},
           "Add up the bf16 weight, the f32 master weight, the f32 gradient, and AdamW's two f32 averages.");
  }
  return "A model of 7 billion parameters therefore needs " +
         ft::memory::format_bytes(model_bytes(7'000'000'000)) + " before it has seen a token.";
}

inline std::string check_fit() {
  const ft::StepSetup given = race_step(ft::Preset("gpt2"));
  ft::StepSetup step = given;
  make_it_fit(step);
  ft::require(step.context() == given.context() && parameters_in(step) == parameters_in(given),
              "The model or the sequence length has changed, so it would learn something else.");
  ft::require(tokens_in(step) == tokens_in(given), "Your step has ", tokens_in(step),
              " tokens, but should have ", tokens_in(given),
              ".\nThe product of batch and accumulate must stay ", given.training.batch, ".");
  const ft::StepMeasurement plan = planned(step);
  const std::string peak = std::to_string(plan.peak_bytes >> 20) + " MiB";
  ft::require(plan.peak_bytes < ft::memory::parse_bytes("3GiB"), "The peak is ", peak,
              ", but must be under 3072 MiB. The model has ", plan.model_bytes >> 20,
              " MiB of that, and saved tensors have ", plan.saved_bytes >> 20,
              " MiB.\nEverything except the model shrinks if you lower `batch`.");
  const long extra = std::lround(100 * (flops_in(plan) / flops_in(planned(given)) - 1));
  return "The peak is now " + peak + ", and the step does " + std::to_string(extra) + "% more arithmetic.";
}

int main() {
  return check_exercises(
      {{"8a, the model's bytes", check_model_bytes}, {"8b, making a step fit", check_fit}});
}
