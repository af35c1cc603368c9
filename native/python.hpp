// These helpers move arrays between Python objects and plain memory.
#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <type_traits>

#include "bytes.hpp"

namespace kvatlas {

namespace nb = nanobind;

// Borrows the memory of a bytes-like object.
class Borrowed {
 public:
  explicit Borrowed(nb::handle object, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Borrowed(const Borrowed&) = delete;
  ~Borrowed() { PyBuffer_Release(&view_); }

  const Py_buffer& view() const { return view_; }
  Bytes bytes() const {
    return {static_cast<const u8*>(view_.buf), static_cast<size_t>(view_.len)};
  }

 private:
  Py_buffer view_;
};

inline Bytes contents(const nb::bytes& object) {
  return {static_cast<const u8*>(object.data()), object.size()};
}

// Packed is a new bytes object, which the caller fills with values of T.
template <class T>
struct Packed {
  explicit Packed(size_t count)
      : object(nb::steal<nb::bytes>(
            PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(count * sizeof(T))))) {
    if (!object.is_valid()) throw nb::python_error();
    data = reinterpret_cast<T*>(PyBytes_AS_STRING(object.ptr()));
  }

  nb::bytes object;
  T* data;
};

namespace python_detail {

[[noreturn]] inline void out_of_range(size_t i) {
  throw nb::value_error(("token " + std::to_string(i) + " is not from 0 to 4294967295").c_str());
}

// Reads a non-negative int of one 30-bit digit in place. A call per token would cost more than
// the rest of a query.
inline bool small_int(PyObject* object, u32& out) {
  if (!PyLong_CheckExact(object)) return false;
  auto* number = reinterpret_cast<PyLongObject*>(object);
#if PY_VERSION_HEX >= 0x030C0000
  if (!PyUnstable_Long_IsCompact(number)) return false;
  const Py_ssize_t value = PyUnstable_Long_CompactValue(number);
  out = static_cast<u32>(value);
  return value >= 0 && value <= UINT32_MAX;
#else
  const size_t digits = static_cast<size_t>(Py_SIZE(object));
  out = static_cast<u32>(digits) * number->ob_digit[0];
  return digits <= 1;
#endif
}

// Reads small ints from index `i` on, and returns the index at which it stopped. The function is
// not inlined, so that its loop has the registers to itself.
[[gnu::noinline]] inline size_t read_small_ints(PyObject* const* items, size_t i, size_t count,
                                                u32* out) {
  for (; i + 4 <= count; i += 4) {
    if (!small_int(items[i], out[i]) || !small_int(items[i + 1], out[i + 1]) ||
        !small_int(items[i + 2], out[i + 2]) || !small_int(items[i + 3], out[i + 3])) {
      break;
    }
  }
  while (i < count && small_int(items[i], out[i])) ++i;
  return i;
}

inline u32 any_int(nb::object item, size_t i) {
  if (!PyIndex_Check(item.ptr()) || PyBool_Check(item.ptr())) {
    throw nb::type_error(("token " + std::to_string(i) + " is a " + Py_TYPE(item.ptr())->tp_name +
                          ", not an integer")
                             .c_str());
  }
  int overflow = 0;
  const long long value = PyLong_AsLongLongAndOverflow(item.ptr(), &overflow);
  if (value == -1 && PyErr_Occurred()) throw nb::python_error();
  if (value < 0 || value > UINT32_MAX) out_of_range(i);
  return static_cast<u32>(value);
}

inline nb::bytes from_sequence(nb::handle tokens) {
  const auto sequence =
      nb::steal(PySequence_Fast(tokens.ptr(), "tokens must be a list or a buffer of integers"));
  if (!sequence.is_valid()) throw nb::python_error();
  const auto length = [&] { return static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence.ptr())); };
  const size_t count = length();
  Packed<u32> out(count);
  PyObject** items = PySequence_Fast_ITEMS(sequence.ptr());
  for (size_t i = 0; i < count; ++i) {
    i = read_small_ints(items, i, count, out.data);
    if (i == count) break;
    // This may run __index__, which may change the list.
    out.data[i] = any_int(nb::borrow(items[i]), i);
    if (length() != count) throw nb::value_error("the token list changed while it was being read");
    items = PySequence_Fast_ITEMS(sequence.ptr());
  }
  return out.object;
}

template <class T>
nb::bytes from_items(const Py_buffer& view) {
  const size_t count = static_cast<size_t>(view.shape[0]);
  const Py_ssize_t stride = view.strides ? view.strides[0] : view.itemsize;
  if (std::is_same_v<T, u32> && stride == sizeof(u32)) {
    // A view of a whole bytes object cannot change, so it needs no copy.
    PyObject* base = PyMemoryView_Check(view.obj) ? PyMemoryView_GET_BASE(view.obj) : nullptr;
    const bool whole = base && PyBytes_CheckExact(base) && PyBytes_GET_SIZE(base) == view.len;
    return whole ? nb::borrow<nb::bytes>(base) : nb::bytes(view.buf, count * sizeof(u32));
  }
  Packed<u32> out(count);
  for (size_t i = 0; i < count; ++i) {
    const T value = load<T>(static_cast<const u8*>(view.buf) + static_cast<Py_ssize_t>(i) * stride);
    if (static_cast<u64>(value) > UINT32_MAX) out_of_range(i);
    out.data[i] = static_cast<u32>(value);
  }
  return out.object;
}

template <class Unsigned>
nb::bytes from_items(const Py_buffer& view, bool is_signed) {
  return is_signed ? from_items<std::make_signed_t<Unsigned>>(view) : from_items<Unsigned>(view);
}

}  // namespace python_detail

// Copies token ids, from any sequence or buffer of integers, into an array of u32.
inline nb::bytes pack_tokens(nb::handle tokens) {
  using namespace python_detail;
  if (PyUnicode_Check(tokens.ptr())) throw nb::type_error("tokens must be integers, not text");
  if (!PyObject_CheckBuffer(tokens.ptr())) return from_sequence(tokens);

  const Borrowed buffer(tokens, PyBUF_RECORDS_RO);
  const Py_buffer& view = buffer.view();
  if (view.ndim != 1) throw nb::value_error("tokens must have exactly one dimension");
  const char* format = view.format ? view.format : "B";
  if (*format == '@' || *format == '=' || *format == '<') ++format;
  if (*format != 0 && format[1] == 0 && std::strchr("bhilqnBHILQN", *format)) {
    const bool is_signed = *format >= 'a';
    if (view.itemsize == 1) return from_items<u8>(view, is_signed);
    if (view.itemsize == 2) return from_items<u16>(view, is_signed);
    if (view.itemsize == 4) return from_items<u32>(view, is_signed);
    if (view.itemsize == 8) return from_items<u64>(view, is_signed);
  }
  // The buffer is big-endian or does not hold integers, so each element is checked on its own.
  return from_sequence(tokens);
}

}  // namespace kvatlas
