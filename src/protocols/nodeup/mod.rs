//! `POST /bootstrap`: the protocol of today's kops. We stand in front of kops-controller, which still signs.
//!
//! A boot makes two calls: one for the node's config, and one for its certificates. `docs/reference/protocol.md` describes both.

mod proxy;
mod reply;
pub mod request;
mod settings;
mod strict;
mod upstream;

pub use self::proxy::Nodeup;
pub use self::settings::Settings;
