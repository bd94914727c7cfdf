//! Keys and certificates. openssl makes and reads them, so that our code is checked against another implementation.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::process::command;
use super::{DAY, Run, Timestamp, read, unique, write};

pub const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
pub const P384: &str = "ec -pkeyopt ec_paramgen_curve:P-384";
pub const RSA: &str = "rsa:2048";

pub const CA: &str = "basicConstraints=critical,CA:TRUE keyUsage=critical,keyCertSign";
pub const CLIENT: &str = "extendedKeyUsage=clientAuth";

pub fn openssl(line: &str, input: &str) -> String {
    command("openssl").words(line).feed(input).ok()
}

/// A certificate and its key, in files.
#[derive(Clone)]
pub struct Pair {
    pub cert: PathBuf,
    pub key: PathBuf,
}

pub struct Spec<'a> {
    pub subject: &'a str,
    pub key: &'a str,
    /// The X.509 extensions, separated by spaces.
    pub extensions: &'a str,
    /// The start and end of the validity, in seconds from now.
    pub valid: (i64, i64),
}

pub const fn spec<'a>(subject: &'a str, extensions: &'a str) -> Spec<'a> {
    Spec { subject, key: P256, extensions, valid: (-DAY, 365 * DAY) }
}

impl Pair {
    pub fn root(folder: &Path, spec: Spec) -> Self {
        Self::make(folder, spec, None)
    }

    pub fn issue(&self, spec: Spec) -> Self {
        Self::make(self.cert.parent().unwrap(), spec, Some(self))
    }

    pub fn pem(&self) -> String {
        read(&self.cert)
    }

    /// Makes the pair with `openssl ca`, the one command that can set both dates.
    fn make(folder: &Path, spec: Spec, issuer: Option<&Self>) -> Self {
        let folder = folder.join(unique("pair"));
        let pair = Self { cert: folder.join("cert.pem"), key: folder.join("key.pem") };
        let config = "[ca]\ndefault_ca=own\n[own]\ndatabase=index\nnew_certs_dir=.\nrand_serial=yes\ndefault_md=sha256\npolicy=any\n[any]\n";
        write(
            folder.join("ca.cnf"),
            format!("{config}[extensions]\nsubjectKeyIdentifier=hash\n{}\n", spec.extensions.replace(' ', "\n")),
        );
        write(folder.join("index"), "");
        let request = format!("req -new -newkey {} -nodes -keyout key.pem -out csr -utf8 -subj", spec.key);
        command("openssl").current_dir(&folder).words(&request).arg(spec.subject).run().ok();
        let date = |seconds: i64| {
            (Timestamp::now() + jiff::SignedDuration::from_secs(seconds)).strftime("%Y%m%d%H%M%SZ").to_string()
        };
        let mut sign = command("openssl");
        sign.current_dir(&folder)
            .words("ca -batch -notext -preserveDN -config ca.cnf -extensions extensions -in csr -out cert.pem");
        sign.args(["-startdate", &date(spec.valid.0), "-enddate", &date(spec.valid.1)]);
        match issuer {
            Some(issuer) => sign.arg("-cert").arg(&issuer.cert).arg("-keyfile").arg(&issuer.key),
            None => sign.words("-selfsign -keyfile key.pem"),
        };
        sign.run().ok();
        pair
    }
}

pub struct Csr {
    pub pem: String,
    pub key: String,
}

pub fn csr(key: &str, subject: &str, more: &str) -> Csr {
    let both = openssl(&format!("req -new -newkey {key} -nodes -keyout - -subj {subject} {more}"), "");
    let (key, pem) = both.split_at(both.find("-----BEGIN CERTIFICATE REQUEST").unwrap());
    Csr { pem: pem.to_owned(), key: key.to_owned() }
}

pub fn node_csr(name: &str) -> Csr {
    csr(P256, &format!("/O=system:nodes/CN=system:node:{name}"), "")
}

/// A shared CSR, for tests in which the key does not matter.
pub static ANY_CSR: LazyLock<Csr> = LazyLock::new(|| csr(P256, "/CN=any", ""));

pub fn x509(certificate: &str, flags: &str) -> String {
    openssl(&format!("x509 -noout -nameopt RFC2253 {flags}"), certificate).trim().to_owned()
}

pub fn alternative_names(certificate: &str) -> Vec<String> {
    let extension = x509(certificate, "-ext subjectAltName");
    let names = extension.lines().skip(1).flat_map(|line| line.split(','));
    names.map(|name| name.split_once(':').unwrap().1.to_owned()).collect()
}

pub fn validity(certificate: &str) -> [Timestamp; 2] {
    ["-startdate", "-enddate"]
        .map(|flag| x509(certificate, &format!("{flag} -dateopt iso_8601")).split_once('=').unwrap().1.parse().unwrap())
}

pub fn sha256(certificate: &str) -> String {
    x509(certificate, "-fingerprint -sha256").split_once('=').unwrap().1.replace(':', "").to_lowercase()
}

/// Whether `chain`, leaf first, leads to `root` and is good for `sslclient` or `sslserver`.
pub fn verifies(chain: &str, root: &Path, purpose: &str) -> bool {
    let file = tempfile::NamedTempFile::new().unwrap();
    write(&file, chain);
    let mut verify = command("openssl");
    verify.words("verify -purpose").arg(purpose).arg("-CAfile").arg(root).arg("-untrusted").args([file.path(); 2]);
    verify.run().code == Some(0)
}
