//! The running server: its other routes, reloads, and faults in the middle of a storm.

mod downloads;
mod faults;
mod reload;
mod webhook;
