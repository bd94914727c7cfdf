//! The server, and the admin's commands.

fn main() -> std::process::ExitCode {
    node_authorizer::node_authorizer()
}
