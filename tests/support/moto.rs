//! Runs moto, an independent emulator of AWS.

use tempfile::TempDir;

use super::http::{Call, Reply};
use super::process::{Daemon, command, free_port};
use super::{Run, until};

/// The account that moto gives to every caller that has assumed no role.
pub const ACCOUNT: &str = "123456789012";

pub struct Moto {
    pub url: String,
    _daemon: Daemon,
    _folder: TempDir,
}

impl Moto {
    pub fn start() -> Self {
        super::turns::wait_for_turn();
        let folder = tempfile::tempdir().unwrap();
        let port = free_port();
        let mut start = command("moto_server");
        start.env("MOTO_EC2_LOAD_DEFAULT_AMIS", "false").words(&format!("--host 127.0.0.1 --port {port}"));
        let moto = Self {
            url: format!("http://127.0.0.1:{port}"),
            _daemon: Daemon::start(&mut start, folder.path()),
            _folder: folder,
        };
        until("moto", || moto.call("/moto-api/").send().status == 200);
        moto
    }

    pub fn call(&self, path: &str) -> Call {
        Call::get(&format!("{}{path}", self.url), "/dev/null".as_ref())
    }

    /// A call that moto takes for one to `service`, with the access key `key`.
    pub fn service(&self, service: &str, key: &str) -> Call {
        self.call("/").args(["--aws-sigv4", &format!("aws:amz:eu-west-1:{service}"), "--user", &format!("{key}:test")])
    }

    #[track_caller]
    pub fn query(&self, service: &str, form: &str) -> Reply {
        let reply = self.service(service, "test").post(form).send();
        assert_eq!(reply.status, 200, "{reply:?}");
        reply
    }
}

/// The text of the first XML element of this name.
#[track_caller]
pub fn element(reply: &Reply, name: &str) -> String {
    let rest = reply.body.split(&format!("<{name}>")).nth(1).unwrap_or_else(|| panic!("no {name} in {reply:?}"));
    rest.split('<').next().unwrap().to_owned()
}
