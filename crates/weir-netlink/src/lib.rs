//! Requests to the kernel. Internal to weir: nothing here is a stable interface.
//!
//! Answers are not decoded whole. Only the attributes that are asked for are read, so that what a
//! newer kernel adds cannot make a device vanish.
#![cfg_attr(not(test), deny(clippy::unwrap_used, clippy::expect_used, clippy::panic))]

use std::io;
use std::net::IpAddr;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer,
    NlasIterator,
};
use netlink_sys::Socket;

const HEADER: usize = 16;
const INTERRUPTIONS: usize = 20;

pub struct Netlink(Socket);

/// A fixed header, then attributes.
pub struct Message {
    bytes: Vec<u8>,
    header: usize,
}

#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl Netlink {
    pub fn open(protocol: i32) -> io::Result<Self> {
        let mut socket = Socket::new(protocol as isize)?;
        socket.bind_auto()?;
        // Makes the kernel honour the filters in a request.
        socket.set_netlink_get_strict_chk(true)?;
        Ok(Self(socket))
    }

    /// Every answer has a header as long as the request's. `numbers` are the request's attributes.
    pub fn list(
        &self,
        kind: u16,
        header: &[u8],
        numbers: &[(u16, u32)],
    ) -> io::Result<Vec<Message>> {
        // A list that changed while it was read may lack what was there all along.
        for _ in 0..INTERRUPTIONS {
            let mut messages = Vec::new();
            if !self.ask(kind, NLM_F_DUMP, header, &encode(numbers), |it| messages.push(it))? {
                return Ok(messages);
            }
        }
        Err(io::ErrorKind::Interrupted.into())
    }

    /// For a list that is too long to hold, and never stands still.
    pub fn each(&self, kind: u16, header: &[u8], visit: impl FnMut(Message)) -> io::Result<()> {
        self.ask(kind, NLM_F_DUMP, header, &[], visit).map(drop)
    }

    pub fn get(&self, kind: u16, header: &[u8], numbers: &[(u16, u32)]) -> io::Result<Message> {
        let mut answer = None;
        self.ask(kind, 0, header, &encode(numbers), |message| answer = Some(message))?;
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
        self.ask(kind, NLM_F_ACK | flags, header, attributes, drop).map(drop)
    }

    /// Says whether a list changed while it was read.
    fn ask(
        &self,
        kind: u16,
        flags: u16,
        header: &[u8],
        attributes: &[u8],
        mut visit: impl FnMut(Message),
    ) -> io::Result<bool> {
        let mut request = [&[0; HEADER], header, attributes].concat();
        let length = request.len() as u32;
        let mut buffer = NetlinkBuffer::new(&mut request);
        buffer.set_length(length);
        buffer.set_message_type(kind);
        buffer.set_flags(NLM_F_REQUEST | flags);
        self.0.send(&request, 0)?;

        let mut interrupted = false;
        loop {
            let (datagram, _) = self.0.recv_from_full()?;
            let mut rest = datagram.as_slice();
            while !rest.is_empty() {
                let answer = NetlinkBuffer::new_checked(rest).map_err(io::Error::other)?;
                let message = Message { bytes: answer.payload().to_vec(), header: header.len() };
                interrupted |= answer.flags() & NLM_F_DUMP_INTR != 0;
                if [NLMSG_DONE, NLMSG_ERROR].contains(&answer.message_type()) {
                    return match message.number_at(0).cast_signed() {
                        0 => Ok(interrupted),
                        code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                    };
                }
                visit(message);
                if flags == 0 {
                    return Ok(false);
                }
                rest =
                    rest.get((answer.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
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
    pub fn bytes(self, kind: u16) -> Option<&'a [u8]> {
        let found = NlasIterator::new(self.0)
            .map_while(Result::ok)
            .find(|attribute| attribute.kind() == kind)?;
        let length = found.length().into();
        found.into_inner().get(4..length)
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
