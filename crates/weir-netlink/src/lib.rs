//! Requests to the kernel. Internal to weir: nothing here is a stable interface.
//!
//! Answers are not decoded whole. Only the attributes that are asked for are read, so that what a
//! newer kernel adds cannot make a device vanish.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

use std::io;
use std::net::IpAddr;
use std::ops::ControlFlow;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NlasIterator,
};
use netlink_sys::Socket;
use nix::sys::socket::{setsockopt, sockopt};

const HEADER: usize = 16;
/// The kernel fills a list's datagrams up to the largest buffer that it has seen, and at most this.
const DATAGRAM: usize = 32 * 1024;
const NLA_F_NESTED: u16 = 1 << 15;
const NFNL_BATCH_GENID: u16 = 1;
const INTERRUPTIONS: usize = 20;

/// A socket for requests, in the network namespace of the thread that opened it.
pub struct Netlink {
    socket: Socket,
    protocol: i32,
}

/// A fixed header, then attributes.
pub struct Message {
    bytes: Vec<u8>,
    header: usize,
}

/// A run of attributes, of a message or within another attribute.
#[derive(Clone, Copy, Default)]
pub struct Attributes<'a>(pub &'a [u8]);

impl Netlink {
    pub fn open(protocol: i32) -> io::Result<Self> {
        let mut socket = Socket::new(protocol as isize)?;
        socket.bind_auto()?;
        // Makes the kernel honour the filters in a request.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Self { socket, protocol })
    }

    /// Every answer has a header as long as the request's. `numbers` are the request's attributes.
    pub fn list(
        &self,
        kind: u16,
        header: &[u8],
        numbers: &[(u16, u32)],
    ) -> io::Result<Vec<Message>> {
        self.list_by(kind, header, &encode(numbers))
    }

    /// As [`Self::list`], for `attributes` that are made by [`attribute`].
    pub fn list_by(&self, kind: u16, header: &[u8], attributes: &[u8]) -> io::Result<Vec<Message>> {
        self.list_until(kind, header, attributes, usize::MAX)
    }

    /// As [`Self::list_by`], but gives nothing for more than `limit` answers, and reads no further.
    pub fn list_up_to(
        &mut self,
        kind: u16,
        header: &[u8],
        attributes: &[u8],
        limit: usize,
    ) -> io::Result<Option<Vec<Message>>> {
        let messages = self.list_until(kind, header, attributes, limit)?;
        if messages.len() <= limit {
            return Ok(Some(messages));
        }
        // Only closing the socket ends a list early.
        *self = Self::open(self.protocol)?;
        Ok(None)
    }

    fn list_until(
        &self,
        kind: u16,
        header: &[u8],
        attributes: &[u8],
        limit: usize,
    ) -> io::Result<Vec<Message>> {
        // A list that changed while it was read may lack what was there all along.
        for _ in 0..INTERRUPTIONS {
            let mut messages = Vec::new();
            let interrupted = self.exchange(kind, NLM_F_DUMP, header, attributes, |message| {
                messages.push(message);
                if messages.len() > limit {
                    ControlFlow::Break(())
                } else {
                    ControlFlow::Continue(())
                }
            })?;
            if !interrupted {
                return Ok(messages);
            }
        }
        Err(io::ErrorKind::Interrupted.into())
    }

    /// For a list that is too long to hold, and never stands still.
    pub fn each(&self, kind: u16, header: &[u8], visit: impl FnMut(Message)) -> io::Result<()> {
        self.ask(kind, NLM_F_DUMP, header, &[], visit)
    }

    pub fn get(&self, kind: u16, header: &[u8], numbers: &[(u16, u32)]) -> io::Result<Message> {
        self.get_by(kind, header, &encode(numbers))
    }

    /// As [`Self::get`], for `attributes` that are made by [`attribute`].
    pub fn get_by(&self, kind: u16, header: &[u8], attributes: &[u8]) -> io::Result<Message> {
        let mut answer = None;
        self.ask(kind, 0, header, attributes, |message| answer = Some(message))?;
        answer.ok_or(io::ErrorKind::NotFound.into())
    }

    /// `attributes` are made by [`attribute`].
    pub fn change(
        &self,
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: &[u8],
    ) -> io::Result<()> {
        self.ask(kind, NLM_F_ACK | flags, header, attributes, drop)
    }

    /// Makes all of these changes to nftables, or none, and reports the first error. Each is a kind,
    /// with its subsystem in the high byte, then flags, a header and attributes.
    pub fn batch<H: AsRef<[u8]>, A: AsRef<[u8]>>(
        &self,
        changes: &[(u16, u16, H, A)],
    ) -> io::Result<()> {
        self.batch_at(None, changes)
    }

    /// As [`Self::batch`], but fails with `ERESTART` if the ruleset is no longer of `generation`.
    pub fn batch_at<H: AsRef<[u8]>, A: AsRef<[u8]>>(
        &self,
        generation: Option<u32>,
        changes: &[(u16, u16, H, A)],
    ) -> io::Result<()> {
        self.send_batch(generation, changes, true)
    }

    /// As [`Self::batch`], but the kernel undoes them all.
    pub fn try_batch<H: AsRef<[u8]>, A: AsRef<[u8]>>(
        &self,
        changes: &[(u16, u16, H, A)],
    ) -> io::Result<()> {
        self.send_batch(None, changes, false)
    }

    fn send_batch<H: AsRef<[u8]>, A: AsRef<[u8]>>(
        &self,
        generation: Option<u32>,
        changes: &[(u16, u16, H, A)],
        commit: bool,
    ) -> io::Result<()> {
        let Some((first, ..)) = changes.first() else { return Ok(()) };
        let [subsystem, _] = first.to_be_bytes();
        let bracket = [0, 0, 0, subsystem];
        let condition = generation.map(|id| big_endian(NFNL_BATCH_GENID, id)).unwrap_or_default();
        let mut bytes = request(libc::NFNL_MSG_BATCH_BEGIN as u16, 0, &bracket, &condition);
        for (kind, flags, header, attributes) in changes {
            bytes.extend(request(*kind, *flags, header.as_ref(), attributes.as_ref()));
        }
        if commit {
            bytes.extend(request(libc::NFNL_MSG_BATCH_END as u16, 0, &bracket, &[]));
        }
        // A batch is one datagram. Where this is not allowed, the usual buffer may still do.
        let _ = setsockopt(&self.socket, sockopt::SndBufForce, &bytes.len().max(1 << 17));
        self.socket.send(&bytes, 0)?;

        // The kernel runs a batch within `send`, so every error is queued by now. All are read, or
        // the next request would take one for its answer.
        let mut outcome = Ok(());
        loop {
            let mut answer = Vec::with_capacity(HEADER + 4);
            match self.socket.recv(&mut answer, libc::MSG_DONTWAIT) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return outcome,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    outcome = outcome.and(Err(error));
                }
                Err(error) => return Err(error),
                Ok(_) if answer.get(4..6) == Some(&NLMSG_ERROR.to_ne_bytes()) => {
                    outcome = outcome.and(status(number_at(&answer, HEADER)));
                }
                Ok(_) => {}
            }
        }
    }

    fn receive(&self) -> io::Result<Vec<u8>> {
        let length = self.socket.recv(&mut Vec::new(), libc::MSG_PEEK | libc::MSG_TRUNC)?;
        let mut datagram = Vec::with_capacity(length.max(DATAGRAM));
        self.socket.recv(&mut datagram, 0)?;
        Ok(datagram)
    }

    fn ask(
        &self,
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: &[u8],
        mut visit: impl FnMut(Message),
    ) -> io::Result<()> {
        let visit = |message| {
            visit(message);
            ControlFlow::Continue(())
        };
        self.exchange(kind, flags, header, attributes, visit).map(drop)
    }

    /// Says whether a list changed while it was read to its end.
    fn exchange(
        &self,
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: &[u8],
        mut visit: impl FnMut(Message) -> ControlFlow<()>,
    ) -> io::Result<bool> {
        self.socket.send(&request(kind, flags, header, attributes), 0)?;

        let mut interrupted = false;
        loop {
            let datagram = self.receive()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let answer = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                let message = Message { bytes: answer.payload().to_vec(), header: header.len() };
                interrupted |= answer.flags() & NLM_F_DUMP_INTR != 0;
                if [NLMSG_DONE, NLMSG_ERROR].contains(&answer.message_type()) {
                    return status(message.number_at(0)).map(|()| interrupted);
                }
                if visit(message).is_break() || flags == 0 {
                    return Ok(false);
                }
                rest =
                    rest.get((answer.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

/// The kind, the flags and the message of each announcement in a datagram. Their headers are left
/// for [`Message::with_header`].
pub fn announcements(mut datagram: &[u8]) -> impl Iterator<Item = (u16, u16, Message)> {
    std::iter::from_fn(move || {
        let it = NetlinkBuffer::new_checked(datagram).ok()?;
        datagram = datagram.get((it.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some((it.message_type(), it.flags(), Message { bytes: it.payload().to_vec(), header: 0 }))
    })
}

fn request(kind: u16, flags: u16, header: &[u8], attributes: &[u8]) -> Vec<u8> {
    let mut request = [&[0; HEADER], header, attributes].concat();
    let length = request.len() as u32;
    let mut buffer = NetlinkBuffer::new(&mut request);
    buffer.set_length(length);
    buffer.set_message_type(kind);
    buffer.set_flags(NLM_F_REQUEST | flags);
    request
}

fn status(code: u32) -> io::Result<()> {
    match code.cast_signed() {
        0 => Ok(()),
        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
    }
}

/// The header of a request to netfilter, for one of its families.
pub fn netfilter_header(family: u8) -> [u8; 4] {
    [family, 0, 0, 0]
}

/// An attribute that holds others.
pub fn nested(kind: u16, attributes: &[Vec<u8>]) -> Vec<u8> {
    attribute(kind | NLA_F_NESTED, &attributes.concat())
}

/// A 32-bit attribute in network byte order, as netfilter's are.
pub fn big_endian(kind: u16, number: u32) -> Vec<u8> {
    attribute(kind, &number.to_be_bytes())
}

/// An attribute that holds text and a NUL.
pub fn string(kind: u16, text: impl AsRef<[u8]>) -> Vec<u8> {
    attribute(kind, &[text.as_ref(), &[0]].concat())
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = 4 + value.len();
    let mut bytes = [&(length as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(length.next_multiple_of(4), 0);
    bytes
}

fn encode(numbers: &[(u16, u32)]) -> Vec<u8> {
    numbers.iter().flat_map(|(kind, number)| attribute(*kind, &number.to_ne_bytes())).collect()
}

/// The 32 bits at `offset`, or zero.
pub fn number_at(bytes: &[u8], offset: usize) -> u32 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |&bytes| u32::from_ne_bytes(bytes))
}

impl Message {
    /// For an answer whose header is not as long as its request's.
    pub fn with_header(self, header: usize) -> Self {
        Self { header, ..self }
    }

    pub fn byte_at(&self, offset: usize) -> u8 {
        self.bytes.get(offset).copied().unwrap_or(0)
    }

    pub fn number_at(&self, offset: usize) -> u32 {
        number_at(&self.bytes, offset)
    }

    pub fn attributes(&self) -> Attributes<'_> {
        Attributes(self.bytes.get(self.header..).unwrap_or_default())
    }
}

impl<'a> Attributes<'a> {
    /// Each one's kind and value, up to the first that is malformed.
    pub fn iter(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(|attribute| {
            let attribute = attribute.ok()?;
            let (kind, length) = (attribute.kind(), attribute.length().into());
            Some((kind, attribute.into_inner().get(4..length)?))
        })
    }

    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        self.iter().find(|(found, _)| *found == kind).map(|(_, value)| value)
    }

    /// Empty if there is no such attribute.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.bytes(kind).unwrap_or_default())
    }

    pub fn big_endian(self, kind: u16) -> Option<u32> {
        self.bytes(kind)?.try_into().ok().map(u32::from_be_bytes)
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        self.bytes(kind).map(|bytes| number_at(bytes, 0))
    }

    pub fn text(self, kind: u16) -> String {
        String::from_utf8_lossy(self.bytes(kind).unwrap_or_default()).trim_end_matches('\0').into()
    }

    pub fn address(self, kind: u16) -> Option<IpAddr> {
        let bytes = self.bytes(kind)?;
        <[u8; 4]>::try_from(bytes)
            .map(IpAddr::from)
            .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
            .ok()
    }
}
