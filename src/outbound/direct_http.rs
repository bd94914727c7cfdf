//! The HTTP settings for every call that the client makes.

use ureq::Agent;
use ureq::config::ConfigBuilder;
use ureq::typestate::AgentScope;

/// A proof goes to the address that was named, and not by way of a proxy or redirect.
/// With no pool, each attempt looks the name up afresh.
pub fn agent_config() -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .proxy(None)
        .max_redirects(0)
        .max_idle_connections(0)
        .http_status_as_error(false)
        .user_agent(concat!("node-join/", env!("CARGO_PKG_VERSION")))
}
