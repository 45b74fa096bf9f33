// Letting go of the GIL and taking it, safely while the interpreter shuts down.
//
// Before 3.14, Python ends a daemon thread that asks for the GIL at that time with `pthread_exit`,
// and unwinding through C++ frames aborts the process. Such a thread sleeps here instead, as it
// does inside Python from 3.14 on.
#pragma once

#include <Python.h>
#include <unistd.h>

namespace bridge::python {

// For a call of Python's C API that may take the GIL, as any that runs Python code may.
template <typename Call>
auto into_python(Call call) {
  try {
    return call();
  } catch (...) {  // C throws nothing, so this is the thread's end
    while (true) pause();
  }
}

class GilReleased {
 public:
  GilReleased() = default;
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() {
    into_python([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

class GilHeld {
 public:
  GilHeld() = default;
  GilHeld(const GilHeld&) = delete;
  GilHeld& operator=(const GilHeld&) = delete;
  ~GilHeld() { PyGILState_Release(state_); }

 private:
  const PyGILState_STATE state_ = into_python(PyGILState_Ensure);
};

}  // namespace bridge::python
