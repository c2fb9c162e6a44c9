#pragma once

// Signals as a request to stop after a step. The main thread catches and releases them, and any
// thread may ask what came.
namespace gradcoord::trainer {

// From now on SIGTERM, SIGHUP and SIGINT are only noted, for the whole process. A second SIGINT
// ends it, and a signal that it was started to ignore stays ignored. Returns false if
// that was so already.
bool CatchStopSignals();

// Undoes it. A signal that was noted then ends the process.
void ReleaseStopSignals();

// The latest signal noted, or 0.
int CaughtSignal();

}  // namespace gradcoord::trainer
