#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <cstdint>
#include <sstream>
#include <string>

// What to replace with your own: the data, the model and the optimizer. It is plain libtorch, and
// only the training thread uses it.

inline constexpr int64_t kVocabulary = 32;
inline constexpr int64_t kPadding = -100;

struct Batch {
  at::Tensor tokens;
  at::Tensor targets;  // kPadding after the end of a row.
};

// This rank's rows of a step's batch. Ranks get different numbers of rows, and rows differ in
// length. The whole batch depends only on the step, so a change of members skips and repeats no
// data.
inline Batch MakeBatch(int64_t step, int rank, int world_size, at::Device device) {
  constexpr int64_t kRows = 10;
  constexpr int64_t kLength = 16;
  const auto random = at::make_generator<at::CPUGeneratorImpl>(step);
  const at::Tensor tokens = at::randint(kVocabulary, {kRows, kLength}, random, at::kLong);
  const at::Tensor noise = at::randint(4, {kRows, kLength}, random, at::kLong);
  const at::Tensor lengths = at::randint(kLength, {kRows, 1}, random, at::kLong) + 1;
  const at::Tensor targets =
      ((3 * tokens + noise) % kVocabulary).masked_fill(at::arange(kLength) >= lengths, kPadding);
  const auto own = [&](const at::Tensor& rows) {
    return rows.slice(0, rank, kRows, world_size).to(device);
  };
  return {own(tokens), own(targets)};
}

struct Model : torch::nn::Module {
  explicit Model(at::Device device) { Module::to(device); }

  // The sum over tokens, and not their mean: no rank knows how many the others have.
  at::Tensor LossSum(const Batch& batch) {
    const at::Tensor logits = head(hidden(embedding(batch.tokens.flatten())).tanh());
    return at::cross_entropy_loss(logits, batch.targets.flatten(), {}, at::Reduction::Sum,
                                  kPadding);
  }

  torch::nn::Embedding embedding =
      register_module("embedding", torch::nn::Embedding(kVocabulary, 24));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(24, 48));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(48, kVocabulary));
};

// All that a newcomer needs from those that were there before it.
struct State {
  explicit State(at::Device on) : device(on), model(on), optimizer(model.parameters(), 3e-3) {}

  std::string Save() const {
    torch::serialize::OutputArchive archive;
    torch::serialize::OutputArchive of_optimizer(archive.compilation_unit());
    model.save(archive);
    optimizer.save(of_optimizer);
    archive.write("optimizer", of_optimizer);
    archive.write("step", c10::IValue(step));
    std::ostringstream bytes;
    archive.save_to(bytes);
    return bytes.str();
  }

  void Load(const std::string& bytes) {
    torch::serialize::InputArchive archive;
    torch::serialize::InputArchive of_optimizer;
    c10::IValue saved_step;
    archive.load_from(bytes.data(), bytes.size(), device);
    archive.read("optimizer", of_optimizer);
    archive.read("step", saved_step);
    model.load(archive);
    optimizer.load(of_optimizer);
    step = saved_step.toInt();
  }

  at::Device device;
  Model model;
  torch::optim::Adam optimizer;
  int64_t step = 0;  // How many are done.
};
