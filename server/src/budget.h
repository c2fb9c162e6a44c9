#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <utility>

#include "errors.h"

namespace gradcoord::server {

// What memory is held for. Lasting things cannot fill the last eighth of the whole budget, so
// running jobs can finish their rounds whatever other jobs have stored.
enum class Use { kLasting, kRound };

// What a node of a map takes besides a large value.
inline constexpr size_t kMapEntryBytes = 64;

// Bytes that workers may make the coordinator hold. A job's budget also draws on the whole one,
// which the Coordinator owns. Each outlives its reservations. Not thread-safe.
class Budget {
 public:
  Budget(size_t limit, const char* flag, Budget* parent = nullptr)
      : limit_(limit), flag_(flag), parent_(parent) {}
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;

  size_t limit() const { return limit_; }
  size_t used() const { return used_; }

  // Why there is no room for `bytes`, or nothing.
  std::optional<Error> CheckRoom(size_t bytes, Use use = Use::kLasting) const {
    const size_t kept = parent_ == nullptr && use == Use::kLasting ? limit_ / 8 : 0;
    if (used_ + bytes <= limit_ - kept) {
      return parent_ == nullptr ? std::nullopt : parent_->CheckRoom(bytes, use);
    }
    return ArgumentError(std::string("the coordinator has no room within ") + flag_ +
                         ", which is " + std::to_string(limit_) + " bytes; raise it, or " +
                         (parent_ == nullptr ? "run fewer jobs" : "store less"));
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
  explicit Reservation(Budget& budget, Use use = Use::kLasting) : budget_(&budget), use_(use) {}
  Reservation(Reservation&& other) noexcept
      : budget_(other.budget_), use_(other.use_), bytes_(std::exchange(other.bytes_, 0)) {}
  Reservation& operator=(Reservation&&) = delete;
  ~Reservation() {
    for (Budget* b = budget_; b != nullptr; b = b->parent_) b->used_ -= bytes_;
  }

  size_t bytes() const { return bytes_; }

  [[nodiscard]] std::optional<Error> Grow(size_t bytes) {
    if (auto error = budget_->CheckRoom(bytes, use_)) return error;
    Force(bytes);
    return std::nullopt;
  }

  // For what replaces something that was within the budget, and cannot be refused.
  void Force(size_t bytes) {
    bytes_ += bytes;
    for (Budget* b = budget_; b != nullptr; b = b->parent_) b->used_ += bytes;
  }

 private:
  Budget* budget_;
  Use use_;
  size_t bytes_ = 0;
};

}  // namespace gradcoord::server
