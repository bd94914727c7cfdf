//! The few commands that the client sends to a TPM (part 3), through the kernel's device or a Unix socket.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::marshal::{Reader, sized, u16s};
use super::public::{Hash, Public, USER_WITH_AUTH};
use crate::pki::random;

const NO_SESSIONS: u16 = 0x8001;
const SESSIONS: u16 = 0x8002;

const OWNER_HIERARCHY: u32 = 0x4000_0001;
const NULL_HANDLE: u32 = 0x4000_0007;
const PASSWORD_SESSION: u32 = 0x4000_0009;
const ENDORSEMENT_HIERARCHY: u32 = 0x4000_000b;

/// TPM_RC_YIELDED, TPM_RC_TESTING and TPM_RC_RETRY, which all mean that the command should be sent again.
const BUSY: [u32; 3] = [0x908, 0x90a, 0x922];
const BUSY_ATTEMPTS: usize = 50;

const HEADER: usize = 10;
const LARGEST_REPLY: usize = 4096;

/// Every TPM reads at least this much of an NV index at once.
const NV_PIECE: u16 = 512;

/// A discrete TPM can take about this long to derive an RSA key. The kernel has its own limits for a device.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(Clone, Copy, Debug)]
enum Command {
    CreatePrimary = 0x131,
    ActivateCredential = 0x147,
    NvRead = 0x14e,
    PolicySecret = 0x151,
    FlushContext = 0x165,
    NvReadPublic = 0x169,
    ReadPublic = 0x173,
    StartAuthSession = 0x176,
}

/// The TPM refused a command.
#[derive(Debug, thiserror::Error)]
#[error("the TPM refused {command:?} with the code {code:#x}; `tpm2_rc_decode {code:#x}` explains it")]
pub struct CommandError {
    command: Command,
    code: u32,
}

impl CommandError {
    /// The error without the number of the handle, session or parameter that it is about.
    fn kind(&self) -> u32 {
        if self.code & 0x80 == 0 { self.code } else { self.code & 0xbf }
    }

    /// TPM_RC_AUTH_FAIL or TPM_RC_BAD_AUTH.
    pub fn is_wrong_password(&self) -> bool {
        [0x8e, 0xa2].contains(&self.kind())
    }

    /// TPM_RC_AUTH_UNAVAILABLE, TPM_RC_NV_LOCKED or TPM_RC_NV_AUTHORIZATION, or a password that we do not have. Unlike a
    /// TPM that is busy or failing, these are the same at every try.
    fn is_forbidden(&self) -> bool {
        [0x12f, 0x148, 0x149].contains(&self.kind()) || self.is_wrong_password()
    }

    /// Whether it is about one of the command's parameters, as for a template of a kind that this TPM lacks.
    pub fn is_bad_parameter(&self) -> bool {
        self.code & 0xc0 == 0xc0
    }

    /// TPM_RC_HANDLE.
    fn is_absent(&self) -> bool {
        self.kind() == 0x8b
    }
}

pub struct Tpm {
    channel: File,
    /// The endorsement hierarchy's password, which is usually empty.
    password: Vec<u8>,
    /// What must be flushed. A TPM with no resource manager has room for only three objects.
    loaded: Vec<u32>,
}

/// A key that the TPM has ready for use.
pub struct KeyHandle {
    handle: u32,
    pub public: Public,
}

impl Tpm {
    pub fn open(path: &Path, password: Vec<u8>) -> Result<Self> {
        let kind = path.metadata()?.file_type();
        let channel = if kind.is_socket() {
            let socket = UnixStream::connect(path)?;
            socket.set_read_timeout(Some(SOCKET_TIMEOUT))?;
            OwnedFd::from(socket).into()
        } else {
            // A command that was written to a file or a disk would damage it.
            ensure!(kind.is_char_device(), "it is neither a character device nor a socket");
            File::options().read(true).write(true).open(path)?
        };
        Ok(Self { channel, password, loaded: Vec::new() })
    }

    /// The contents of an NV index, if it exists, has been written, and may be read. No index is needed for a join.
    pub fn read_index(&mut self, index: u32) -> Result<Option<Vec<u8>>> {
        const READABLE_BY_ITSELF: u32 = 1 << 18;
        const WRITTEN: u32 = 1 << 29;
        let Some(reply) = if_present(self.call(Command::NvReadPublic, &[index], &[], &[]))? else { return Ok(None) };
        let mut public = Reader(Reader(&reply).sized()?);
        let _index_and_hash = public.bytes(6)?;
        let attributes = public.u32()?;
        if attributes & WRITTEN == 0 {
            return Ok(None);
        }
        let reader = if attributes & READABLE_BY_ITSELF == 0 { OWNER_HIERARCHY } else { index };
        let _policy = public.sized()?;
        let size = public.u16()?;
        let mut contents = Vec::new();
        for offset in (0..size).step_by(NV_PIECE.into()) {
            let range = u16s(&[NV_PIECE.min(size - offset), offset]);
            let reply = match self.call(Command::NvRead, &[reader, index], &[password(&[])], &range) {
                Err(error) if error.downcast_ref().is_some_and(CommandError::is_forbidden) => return Ok(None),
                reply => reply?,
            };
            contents.extend_from_slice(parameters(&reply)?.sized()?);
        }
        Ok(Some(contents))
    }

    /// The key at a persistent handle, if there is one of a kind that we know.
    pub fn persistent(&mut self, handle: u32) -> Result<Option<KeyHandle>> {
        let Some(reply) = if_present(self.call(Command::ReadPublic, &[handle], &[], &[]))? else { return Ok(None) };
        Ok(Public::parse(Reader(&reply).sized()?).ok().map(|public| KeyHandle { handle, public }))
    }

    /// Derives a key from the endorsement seed. The same template always gives the same key, and nothing is stored.
    pub fn derive(&mut self, template: &Public) -> Result<KeyHandle> {
        let no_sensitive_data = sized(&u16s(&[0, 0]));
        let no_outside_info_or_pcrs = u16s(&[0, 0, 0]);
        let request = [no_sensitive_data, sized(&template.to_bytes()), no_outside_info_or_pcrs].concat();
        let reply =
            self.call(Command::CreatePrimary, &[ENDORSEMENT_HIERARCHY], &[password(&self.password)], &request)?;
        let mut reply = Reader(&reply);
        let handle = reply.u32()?;
        self.loaded.push(handle);
        Ok(KeyHandle { handle, public: Public::parse(parameters(reply.0)?.sized()?)? })
    }

    /// Decrypts a credential. The TPM does that only if it holds both keys. `wrapped` is the two TPM2Bs of the command.
    pub fn activate(&mut self, attestation: &KeyHandle, endorsement: &KeyHandle, wrapped: &[u8]) -> Result<Vec<u8>> {
        let permission = if endorsement.public.has(USER_WITH_AUTH) {
            password(&[])
        } else {
            authorization(self.start_policy(endorsement.public.name_hash)?, &[])
        };
        let handles = [attestation.handle, endorsement.handle];
        let reply = self.call(Command::ActivateCredential, &handles, &[password(&[]), permission], wrapped)?;
        Ok(parameters(&reply)?.sized()?.to_vec())
    }

    /// Frees the keys and sessions that have been made so far.
    pub fn flush(&mut self) {
        for handle in std::mem::take(&mut self.loaded) {
            // If this fails, so does the next command, which reports it.
            let _ = self.call(Command::FlushContext, &[handle], &[], &[]);
        }
    }

    /// Starts a session that meets an endorsement key's usual policy, which asks for the hierarchy's password.
    fn start_policy(&mut self, hash: Hash) -> Result<u32> {
        const POLICY_SESSION: u8 = 1;
        const NO_CIPHER: u16 = 0x0010;
        let request = [sized(&random::<16>()?), sized(&[]), vec![POLICY_SESSION], u16s(&[NO_CIPHER, hash as u16])];
        let reply = self.call(Command::StartAuthSession, &[NULL_HANDLE, NULL_HANDLE], &[], &request.concat())?;
        let session = Reader(&reply).u32()?;
        self.loaded.push(session);
        // The nonce, the command's hash, the policy's reference and the expiry are all empty.
        let no_limits = [0; 10];
        self.call(Command::PolicySecret, &[ENDORSEMENT_HIERARCHY, session], &[password(&self.password)], &no_limits)?;
        Ok(session)
    }

    /// Returns what follows the reply's header.
    fn call(&mut self, command: Command, handles: &[u32], sessions: &[Vec<u8>], request: &[u8]) -> Result<Vec<u8>> {
        let mut body: Vec<u8> = handles.iter().flat_map(|handle| handle.to_be_bytes()).collect();
        if !sessions.is_empty() {
            let sessions = sessions.concat();
            body.extend(u32::try_from(sessions.len())?.to_be_bytes().into_iter().chain(sessions));
        }
        body.extend_from_slice(request);
        let tag = if sessions.is_empty() { NO_SESSIONS } else { SESSIONS };
        let size = u32::try_from(HEADER + body.len())?;
        let message = [&tag.to_be_bytes()[..], &size.to_be_bytes(), &(command as u32).to_be_bytes(), &body].concat();
        for _ in 0..BUSY_ATTEMPTS {
            self.channel.write_all(&message)?;
            match self.receive()? {
                (0, reply) => return Ok(reply),
                (code, _) if BUSY.contains(&code) => std::thread::sleep(Duration::from_millis(100)),
                (code, _) => bail!(CommandError { command, code }),
            }
        }
        bail!("the TPM stays too busy for {command:?}")
    }

    /// Returns the reply's code and the rest of it. A device gives it all in one read, and a socket may not.
    fn receive(&mut self) -> Result<(u32, Vec<u8>)> {
        let mut received = Vec::new();
        loop {
            let mut piece = [0; LARGEST_REPLY];
            let length = self.channel.read(&mut piece)?;
            ensure!(length > 0, "it gave no answer");
            received.extend(piece.iter().take(length));
            if received.len() >= HEADER {
                let mut reply = Reader(&received);
                let tag = reply.u16()?;
                let size = usize::try_from(reply.u32()?)?;
                ensure!([NO_SESSIONS, SESSIONS].contains(&tag) && size <= LARGEST_REPLY, "it is not a TPM 2.0");
                if received.len() >= size {
                    return Ok((reply.u32()?, reply.0.to_vec()));
                }
            }
        }
    }
}

impl Drop for Tpm {
    fn drop(&mut self) {
        self.flush();
    }
}

fn password(secret: &[u8]) -> Vec<u8> {
    authorization(PASSWORD_SESSION, secret)
}

/// A TPMS_AUTH_COMMAND with no nonce. The session stays open, so that it is flushed like everything else.
fn authorization(session: u32, secret: &[u8]) -> Vec<u8> {
    const CONTINUE_SESSION: u8 = 1;
    [session.to_be_bytes().into(), sized(&[]), vec![CONTINUE_SESSION], sized(secret)].concat()
}

/// The parameters in the reply to a command that had sessions.
fn parameters(reply: &[u8]) -> Result<Reader<'_>> {
    let mut reply = Reader(reply);
    let size = reply.u32()?.try_into()?;
    reply.bytes(size).map(Reader).context("the TPM's reply")
}

fn if_present(reply: Result<Vec<u8>>) -> Result<Option<Vec<u8>>> {
    match reply {
        Err(error) if error.downcast_ref().is_some_and(CommandError::is_absent) => Ok(None),
        reply => reply.map(Some),
    }
}
