//! Connections, their limits, and TLS.

mod connections;
mod limits;
mod mutual_tls;
mod overload;
mod own_certificate;
