//! Rewrites the `:authority` of gRPC calls on a Unix socket.
//!
//! The kubelet's plugin manager sends the socket's path there, and so do gRPC's clients for Python
//! and Java. That is no URI authority, and h2 resets the stream before tonic sees it, so the header
//! is replaced on its way in. The client may be a tenant's, so all that it can cost is bounded.

use std::io;

use loona_hpack::{Decoder, Encoder};
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, DuplexStream},
    net::UnixStream,
};

const PREFACE_LENGTH: usize = 24;
/// HTTP/2's default for a frame, and far more than the headers of a gRPC call.
const MAX_LENGTH: usize = 16 << 10;
/// HTTP/2's default for the table of header compression, which no server of ours raises.
const MAX_TABLE: usize = 4096;
/// What HTTP/2 counts for a header, beside its name and value.
const HEADER_OVERHEAD: usize = 32;
/// The most frames that may continue one block of headers.
const MAX_CONTINUATIONS: usize = 8;
/// How many bytes of headers, and of other frames, take about as long as handling one frame.
const BYTES_FOR_A_UNIT: (usize, usize) = (4, 1024);

const HEADERS: u8 = 0x1;
const END_STREAM: u8 = 0x1;
const END_HEADERS: u8 = 0x4;
const PADDED: u8 = 0x8;
const PRIORITY: u8 = 0x20;

/// The same connection, with `localhost` as the authority of every request.
pub fn rewritten(client: UnixStream) -> DuplexStream {
    let (connection, relaying) = paced(client, |_| async {});
    tokio::spawn(relaying);
    connection
}

/// Like [`rewritten`], with the work of relaying, which lasts as long as the connection.
///
/// `pace` is awaited for each of the client's frames, with the units of work that it causes. A small
/// frame is one.
pub fn paced<Wait: Future<Output = ()>>(
    mut client: UnixStream,
    pace: impl FnMut(u32) -> Wait,
) -> (DuplexStream, impl Future<Output = ()>) {
    let (ours, servers) = tokio::io::duplex(MAX_LENGTH);
    let relaying = async move {
        let ((from_client, mut to_client), (mut from_server, to_server)) =
            (client.split(), tokio::io::split(ours));
        tokio::select! {
            _ = relay(from_client, to_server, pace) => {}
            _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
        }
    };
    (servers, relaying)
}

async fn relay<Wait: Future<Output = ()>>(
    mut client: impl AsyncRead + Unpin,
    mut server: impl AsyncWrite + Unpin,
    mut pace: impl FnMut(u32) -> Wait,
) -> io::Result<()> {
    let mut preface = [0; PREFACE_LENGTH];
    client.read_exact(&mut preface).await?;
    server.write_all(&preface).await?;
    let (mut decoder, mut encoder) = (Decoder::new(), Encoder::new());
    decoder.set_max_allowed_table_size(MAX_TABLE);
    let units = |bytes: usize, each: usize| u32::try_from(1 + bytes / each).unwrap_or(u32::MAX);
    loop {
        let mut frame = Frame::read(&mut client).await?;
        if frame.kind == HEADERS {
            let block = frame.header_block(&mut client).await?;
            pace(units(block.len(), BYTES_FOR_A_UNIT.0)).await;
            let headers = with_plain_authority(&mut decoder, &block)?;
            frame.payload = encoder.encode(headers.iter().map(|(name, value)| (&**name, &**value)));
            frame.flags = frame.flags & END_STREAM | END_HEADERS;
        } else {
            pace(units(frame.payload.len(), BYTES_FOR_A_UNIT.1)).await;
        }
        server.write_all(&frame.to_bytes()).await?;
    }
}

/// One byte of a block can stand for kilobytes, so the limit applies while it is decoded.
fn with_plain_authority(
    decoder: &mut Decoder<'_>,
    block: &[u8],
) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let (mut headers, mut length) = (Vec::new(), 0);
    let decoded = decoder.decode_with_cb(block, |name, value| {
        let value = match &*name {
            b":authority" => b"localhost",
            _ => &*value,
        };
        length += name.len() + value.len() + HEADER_OVERHEAD;
        if length <= MAX_LENGTH {
            headers.push((name.to_vec(), value.to_vec()));
        }
    });
    decoded.map_err(io::Error::other)?;
    within_limit(length).map(|_| headers)
}

struct Frame {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: Vec<u8>,
}

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let (length_and_kind, flags, stream) = (
            from.read_u32().await?,
            from.read_u8().await?,
            from.read_u32().await?,
        );
        let mut payload = vec![0; within_limit((length_and_kind >> 8) as usize)?];
        from.read_exact(&mut payload).await?;
        Ok(Self {
            kind: length_and_kind as u8,
            flags,
            stream,
            payload,
        })
    }

    /// This frame's part of the headers, and the parts in the frames that continue it.
    async fn header_block(&self, rest: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
        let (is_padded, has_priority) = (self.flags & PADDED != 0, self.flags & PRIORITY != 0);
        let padding = self
            .payload
            .first()
            .filter(|_| is_padded)
            .map_or(0, |length| usize::from(*length));
        let inner = usize::from(is_padded) + 5 * usize::from(has_priority)
            ..self.payload.len().saturating_sub(padding);
        let (mut block, mut flags) = (
            self.payload
                .get(inner)
                .ok_or(io::ErrorKind::InvalidData)?
                .to_vec(),
            self.flags,
        );
        for _ in 0..=MAX_CONTINUATIONS {
            if flags & END_HEADERS != 0 {
                return Ok(block);
            }
            let more = Self::read(rest).await?;
            within_limit(block.len() + more.payload.len())?;
            block.extend(more.payload);
            flags = more.flags;
        }
        Err(io::ErrorKind::InvalidData.into())
    }

    fn to_bytes(&self) -> Vec<u8> {
        let length = (self.payload.len() as u32).to_be_bytes();
        [
            &length[1..],
            &[self.kind, self.flags],
            &self.stream.to_be_bytes(),
            &self.payload,
        ]
        .concat()
    }
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length > MAX_LENGTH {
        Err(io::ErrorKind::InvalidData.into())
    } else {
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;

    fn relayed(frames: &[u8]) -> Vec<u8> {
        let (sent, mut received) = ([&[0; PREFACE_LENGTH], frames].concat(), Vec::new());
        let runtime = tokio::runtime::Builder::new_current_thread()
            .build()
            .unwrap();
        runtime
            .block_on(relay(sent.as_slice(), &mut received, |_| async {}))
            .unwrap_err();
        received.split_off(PREFACE_LENGTH)
    }

    #[test]
    fn only_the_authority_changes_however_the_headers_are_framed() {
        let block = Encoder::new().encode([
            (&b":authority"[..], &b"/var/lib/a.sock"[..]),
            (b"te", b"trailers"),
        ]);
        let padded = [&[2, 0, 0, 0, 0, 0], &block[..3], &[0, 0]].concat();
        let frame = |kind, flags, payload: &[u8]| {
            Frame {
                kind,
                flags,
                stream: 1,
                payload: payload.into(),
            }
            .to_bytes()
        };
        let data = frame(0, END_STREAM, b"body");
        let sent = [
            frame(HEADERS, PADDED | PRIORITY, &padded),
            frame(0x9, END_HEADERS, &block[3..]),
            data.clone(),
        ];
        let rewritten = Encoder::new().encode([
            (&b":authority"[..], &b"localhost"[..]),
            (b"te", b"trailers"),
        ]);
        assert_eq!(
            relayed(&sent.concat()),
            [frame(HEADERS, END_HEADERS, &rewritten), data].concat()
        );
    }

    #[test]
    fn headers_that_would_cost_without_bound_end_the_connection() {
        let frame = |kind, flags, payload| {
            Frame {
                kind,
                flags,
                stream: 1,
                payload,
            }
            .to_bytes()
        };
        let get = [0x82];
        let repeated = Encoder::new().encode([(&b"a"[..], &[b'b'; 2000][..]); 100]);
        let larger_table = [&[0x3f, 0xe1, 0x7f][..], &get].concat();
        let continued = |times: usize| {
            let empty = frame(0x9, 0, Vec::new()).repeat(times - 1);
            [
                frame(HEADERS, 0, Vec::new()),
                empty,
                frame(0x9, END_HEADERS, get.into()),
            ]
            .concat()
        };
        for (sent, is_passed_on) in [
            (continued(MAX_CONTINUATIONS), true),
            (continued(MAX_CONTINUATIONS + 1), false),
            (frame(HEADERS, END_HEADERS, repeated), false),
            (frame(HEADERS, END_HEADERS, larger_table), false),
        ] {
            assert_eq!(!relayed(&sent).is_empty(), is_passed_on, "{sent:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_header_frame_is_passed_on_whole_or_not_at_all(flags: u8, payload in vec(any::<u8>(), 0..12)) {
            let received = relayed(&Frame { kind: HEADERS, flags, stream: 1, payload }.to_bytes());
            prop_assert!(received.is_empty() || received.len() == 9 + usize::from(received[2]));
        }
    }
}
