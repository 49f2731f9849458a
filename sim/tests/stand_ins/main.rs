//! The simulation's stand-ins answer as the real API server and NATS do. Each test runs one script
//! against both, and compares what they said.
#![cfg(test)]

mod api_server;
mod nats;
