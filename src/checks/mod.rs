//! Code that only the fuzzers and the check of forbidden calls compile. No program holds it.

#[cfg(forbidden_calls)]
mod forbidden_calls;
#[cfg(fuzzing)]
pub mod fuzzing;
