// Choosing experts, written once for both devices. Beyond what common/scores.h lists, a Row has:
//   keys[e], group_keys[g], ids[j], values[e]  arrays that its whole team sees, after team.sync()
//   publish(array, f)                          array[the expert of i] = f(i), and a sync
//   collect(array, part)                       the reverse, between two syncs
//   pick(first, last)                          moves the best experts from `keys` to ids[first:last], in order
//   for_each_token(f)                          f(token) with a Token, for work that is not the same in all lanes
// Every thread of a team takes every branch that holds a sync or a reduction, so no such branch depends on the token.
#pragma once

#include "common/scores.h"

namespace moe {

// Below every key, even that of -inf.
inline constexpr int32_t kClosed = std::numeric_limits<int32_t>::min();

// One token's part of a Row's arrays.
template <int kStride>
struct Token {
  int index;     // always valid
  bool present;  // false past the end of the tokens, where nothing may be written
  int lane;      // in the Row's Value
  int32_t* ids;
  int32_t* keys;
  float* values;

  MOE_INLINE int32_t& id(int choice) const { return ids[choice * kStride + lane]; }
  MOE_INLINE int32_t& key(int expert) const { return keys[expert * kStride + lane]; }
  MOE_INLINE float& value(int expert) const { return values[expert * kStride + lane]; }
};

// Between a float's bits and an integer that is ordered as the float is, in either direction.
template <typename Key>
MOE_INLINE Key flip_negative(Key bits) {
  return bits ^ (bits >> 31 & 0x7fffffff);
}

// NaN ranks with -inf, and -0 with +0.
template <typename Key, typename V>
MOE_INLINE Key key_of(V value) {
  return flip_negative(__builtin_bit_cast(Key, larger(value, Math<V>::splat(-kInfinity)) + 0.0f));
}

template <typename V, typename Key>
MOE_INLINE V value_of(Key key) {
  return __builtin_bit_cast(V, flip_negative(key));
}

// The sum of the `count` largest of the keys that for_each_key(f) passes to f.
template <typename V, typename Key, typename ForEachKey>
MOE_INLINE V sum_of_largest(int count, ForEachKey for_each_key) {
  const Key closed = Key{} + kClosed;
  if (count <= 2) {
    Key first = closed, second = closed;
    for_each_key([&](Key key) {
      second = larger(second, key < first ? key : first);
      first = larger(first, key);
    });
    return count == 1 ? value_of<V>(first) : value_of<V>(first) + value_of<V>(second);
  }
  // Step down through the distinct values, staying on one while it has copies left.
  V sum = {};
  Key current = ~closed, copies = {};
  for (int taken = 0; taken < count; ++taken) {
    Key next = closed, next_copies = {};
    for_each_key([&](Key key) { next = larger(next, key < current ? key : closed); });
    for_each_key([&](Key key) { next_copies = key == next ? next_copies + 1 : next_copies; });
    current = copies > 0 ? current : next;
    copies = (copies > 0 ? copies : next_copies) - 1;
    sum += value_of<V>(current);
  }
  return sum;
}

// Closes the keys outside the best expert groups. Of two equal groups the lower wins.
template <typename Row, typename Key = typename Row::Key>
MOE_INLINE void limit_groups(const GateParams& params, Row& row) {
  const int groups = params.expert_groups, size = params.logits.num_experts / groups;
  const int start = row.team.bank() % size;
  const auto for_each_key = [&](int group, auto body) {
    Key* const keys = row.keys + group * size;
    for (int i = 0, at = start; i < size; ++i, at = at + 1 < size ? at + 1 : 0) body(keys[at]);
  };
  for (int group = row.team.lane; group < groups; group += row.team.size) {
    row.group_keys[group] = key_of<Key>(
        sum_of_largest<typename Row::Value, Key>(params.group_top, [&](auto body) { for_each_key(group, body); }));
  }
  row.team.sync();
  for (int group = row.team.lane; group < groups; group += row.team.size) {
    const Key own = row.group_keys[group];
    Key ahead = {};
    for (int other = 0; other < groups; ++other) {
      ahead = row.group_keys[other] > own - int(other < group) ? ahead + 1 : ahead;
    }
    for_each_key(group, [&](Key& key) { key = ahead < params.groups_kept ? key : Key{} + kClosed; });
  }
  row.team.sync();
}

// Sets the keys to f(i).
template <typename Row, typename F>
MOE_INLINE void rank_by(Row& row, F f) {
  using Key = typename Row::Key;
  row.publish(row.keys, [&](int i) { return row.exists(i) ? key_of<Key>(f(i)) : Key{} + kClosed; });
}

// Closes the keys of ids[:count].
template <typename Row>
MOE_INLINE void close_chosen(Row& row, int count) {
  row.for_each_token([&](auto token) {
    for (int j = row.team.lane; j < count; j += row.team.size) {
      if (token.id(j) >= 0) token.key(token.id(j)) = kClosed;
    }
  });
  row.team.sync();
}

// Sets ids[:k] to the given ones, or to -1 where those are out of range.
template <typename Row>
MOE_INLINE void read_chosen(Row& row, AnyIds ids, int k, int num_experts) {
  row.for_each_token([&](auto token) {
    for (int j = row.team.lane; j < k; j += row.team.size) token.id(j) = ids.at(token.index * k + j, num_experts);
  });
  row.team.sync();
}

// Fills ids with the k choices and then the runners-up, where something other than the logits steers them.
template <typename Row, typename V = typename Row::Value>
MOE_INLINE void choose_steered(const GateParams& params, Row& row) {
  int made = 0;
  if (params.replay.data) {
    read_chosen(row, params.replay, made = params.k, params.logits.num_experts);
  } else if (params.plain_first) {
    rank_by(row, [&](int i) { return row.z[i]; });
    row.pick(0, made = 1);
  }
  if (made == params.k + params.rounds) return;

  if (params.shift_per_token) {
    row.load_tokens({const_cast<float*>(params.shift)}, row.d, 0);
  } else if (params.shift || params.bias) {
    row.for_each_expert(params.shift ? params.shift : params.bias, [&](int i, V value) { row.d[i] = value; });
  } else {
    row.each([&](int i) { row.d[i] = V{}; });
  }
  const bool by_score = params.bias || params.limits_groups();
  rank_by(row, [&](int i) { return (by_score ? row.s[i] : row.z[i]) + row.d[i]; });
  if (params.limits_groups()) limit_groups(params, row);
  if (made) close_chosen(row, made);
  row.pick(made, params.k + params.rounds);
}

}  // namespace moe
