//! A software TPM on a Unix socket, and tpm2-tools to use it with.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use super::pki::Pair;
use super::process::{Daemon, NODE_JOIN, command};
use super::{Run, until, write};

pub struct Swtpm {
    _daemon: Daemon,
    pub folder: TempDir,
}

impl Swtpm {
    /// One with no certificate and no persistent key.
    pub fn blank() -> Self {
        Self::start(tempfile::tempdir().unwrap())
    }

    /// One with certificates for a low-range RSA key and a high-range P-384 key. Their CA is in `ca/issuercert.pem`.
    pub fn manufactured() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let at = folder.path().display();
        write(folder.path().join("options"), "--platform-manufacturer a\n--platform-version 1\n--platform-model b\n");
        write(
            folder.path().join("ca.conf"),
            format!(
                "statedir = {at}/ca\nsigningkey = {at}/ca/key.pem\nissuercert = {at}/ca/issuercert.pem\ncertserial = {at}/ca/serial\n"
            ),
        );
        write(
            folder.path().join("setup.conf"),
            format!(
                "create_certs_tool = swtpm_localca\ncreate_certs_tool_config = {at}/ca.conf\ncreate_certs_tool_options = {at}/options\n"
            ),
        );
        command("swtpm_setup")
            .words(&format!("--tpm2 --tpmstate {at} --create-ek-cert --config {at}/setup.conf"))
            .run()
            .ok();
        Self::start(folder)
    }

    fn start(folder: TempDir) -> Self {
        let flags = "socket --tpm2 --tpmstate dir=. --flags startup-clear --server type=unixio,path=tpm --ctrl type=unixio,path=tpm.ctrl";
        let daemon = Daemon::start(command("swtpm").current_dir(&folder).words(flags), folder.path());
        until("swtpm", || UnixStream::connect(folder.path().join("tpm")).is_ok());
        Self { _daemon: daemon, folder }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn flag(&self) -> String {
        format!("--tpm {}", self.path("tpm").display())
    }

    pub fn hash(&self, flags: &str) -> String {
        command(NODE_JOIN).words(&format!("fingerprint {} {flags}", self.flag())).run().ok().trim().to_owned()
    }

    /// A shell in the TPM's folder. With no resource manager, each tool's objects must be flushed after it.
    pub fn shell(&self, script: &str) -> Command {
        let tools = ["createek", "createak", "activatecredential", "makecredential", "readpublic"];
        let wrappers =
            tools.map(|tool| format!("tpm2_{tool}() {{ command tpm2_{tool} \"$@\"; tpm2_flushcontext -t; }}\n"));
        let mut shell = command("sh");
        shell.current_dir(&self.folder).env("TPM2TOOLS_TCTI", format!("swtpm:path={}", self.path("tpm").display()));
        shell.args(["-ec", &(wrappers.concat() + script)]);
        shell
    }

    /// Has `ca` certify the low-range key of this algorithm, and returns the flag that gives the certificate.
    pub fn certify(&self, algorithm: &str, ca: &Pair, extensions: &str, days: i32) -> String {
        self.certify_with(algorithm, ca, extensions, &format!("-days {days}"))
    }

    pub fn certify_with(&self, algorithm: &str, ca: &Pair, extensions: &str, flags: &str) -> String {
        let file = self.path(&super::unique("certificate"));
        write(self.path("extensions"), extensions);
        let script = format!(
            "tpm2_createek -G {algorithm} -c ek.ctx -f pem -u ek.pem
             openssl x509 -new -subj /CN=ek -force_pubkey ek.pem -CA {} -CAkey {} {flags} -extfile extensions",
            ca.cert.display(),
            ca.key.display()
        );
        write(&file, self.shell(&script).run().ok() + &ca.pem());
        format!("--tpm-certificate {}", file.display())
    }
}
