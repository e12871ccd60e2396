// Which streams last read and wrote each byte.
#pragma once
#include <ATen/core/Tensor.h>

#include <map>
#include <string_view>
#include <vector>

namespace sim {

struct Span {
  char* begin;
  char* end;
  bool write;
  bool conflicts(const Span& o) const { return (write || o.write) && begin < o.end && o.begin < end; }
  size_t hash() const { return std::hash<std::string_view>()({begin, size_t(end - begin)}); }
};

inline Span span_of(const at::Tensor& tensor, bool write) {
  if (tensor.numel() == 0) return {nullptr, nullptr, write};
  int64_t elements = 1;
  for (int64_t d = 0; d < tensor.dim(); ++d) elements += (tensor.size(d) - 1) * tensor.stride(d);
  auto* begin = static_cast<char*>(const_cast<void*>(tensor.storage().data()));
  begin += tensor.storage_offset() * tensor.itemsize();
  return {begin, begin + elements * tensor.itemsize(), write};
}

struct Access {
  bool write;
  int lane;
  uint64_t tick;
  const char* what;
};

// Disjoint pieces, so that an access costs what it overlaps, however many slices a buffer has been cut into.
class History {
  struct Piece {
    char* end;
    std::vector<Access> accesses;
  };
  std::map<char*, Piece> pieces;

  // Returns the first piece from `address` on.
  auto cut(char* address) {
    auto next = pieces.lower_bound(address);
    if (next == pieces.begin() || std::prev(next)->second.end <= address) return next;
    Piece& straddling = std::prev(next)->second;
    next = pieces.emplace_hint(next, address, straddling);
    straddling.end = address;
    return next;
  }

 public:
  template <class F>
  void visit(const Span& span, const F& f) {
    if (span.begin == span.end) return;
    for (auto last = cut(span.end), piece = cut(span.begin); piece != last; ++piece) {
      for (const Access& access : piece->second.accesses) f(access);
    }
  }

  void forget(const Span& span) {
    auto last = cut(span.end);
    pieces.erase(cut(span.begin), last);
  }

  void assign(const Span& span, std::vector<Access> accesses) {
    forget(span);
    pieces.emplace(span.begin, Piece{span.end, std::move(accesses)});
  }

  void add(const Span& span, const Access& now) {
    if (span.begin == span.end) return;
    if (now.write) return assign(span, {now});
    cut(span.end);
    auto piece = cut(span.begin);
    for (char* at = span.begin; at < span.end; at = piece++->second.end) {
      if (piece == pieces.end() || piece->first > at) {
        char* gap_end = piece == pieces.end() ? span.end : std::min(span.end, piece->first);
        piece = pieces.emplace_hint(piece, at, Piece{gap_end});
      }
      std::erase_if(piece->second.accesses, [&](const Access& old) { return !old.write && old.lane == now.lane; });
      piece->second.accesses.push_back(now);
    }
  }
};

}  // namespace sim
