#pragma once

#include <cstddef>
#include <string>
#include <utility>

namespace gradcoord::server {

// Bytes that workers may make the coordinator hold. A job's budget also draws on the whole one.
class Budget {
 public:
  Budget(size_t limit, const char* flag, Budget* parent = nullptr)
      : limit_(limit), flag_(flag), parent_(parent) {}
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  size_t used() const { return used_; }

  // The budget that has no room for `bytes`, or null.
  const Budget* Refuser(size_t bytes) const {
    if (used_ + bytes > limit_) return this;
    return parent_ == nullptr ? nullptr : parent_->Refuser(bytes);
  }

  std::string Refusal() const {
    return "the coordinator would hold more than " + std::to_string(limit_) + " bytes (" + flag_ +
           ")";
  }

 private:
  friend class Reservation;

  size_t limit_;
  const char* flag_;
  Budget* parent_;
  size_t used_ = 0;
};

// Part of a budget, given back on destruction.
class Reservation {
 public:
  explicit Reservation(Budget& budget) : budget_(&budget) {}
  Reservation(Reservation&& other) noexcept
      : budget_(other.budget_), bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation&&) = delete;
  ~Reservation() {
    for (Budget* b = budget_; b != nullptr; b = b->parent_) b->used_ -= bytes_;
  }

  // Returns the budget that refused, or null.
  [[nodiscard]] const Budget* Grow(size_t bytes) {
    const Budget* refuser = budget_->Refuser(bytes);
    if (refuser == nullptr) Force(bytes);
    return refuser;
  }

  // For what replaces something that was within the budget, and cannot be refused.
  void Force(size_t bytes) {
    bytes_ += bytes;
    for (Budget* b = budget_; b != nullptr; b = b->parent_) b->used_ += bytes;
  }

 private:
  Budget* budget_;
  size_t bytes_ = 0;
};

}  // namespace gradcoord::server
