//! The client that a machine runs at boot.

fn main() -> std::process::ExitCode {
    node_authorizer::node_join()
}
