//! Copies that go straight to memory, without first reading what they overwrite.

/// As `copy_from_slice`, but on x86-64 the result bypasses the caches.
pub fn copy_past_caches(into: &mut [u8], from: &[u8]) {
    assert_eq!(into.len(), from.len());
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has these instructions.
        return unsafe { copy_avx(into, from) };
    }
    into.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn copy_avx(into: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_stream_si256};

    let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m256i>(into);
    let (from_head, rest) = from.split_at(head.len());
    let (from_body, from_tail) = rest.as_chunks::<32>();
    head.copy_from_slice(from_head);
    for (into, from) in body.iter_mut().zip(from_body) {
        // SAFETY: `into` is aligned and ours, and nothing touches it before the fence.
        unsafe { _mm256_stream_si256(into, bytemuck::cast(*from)) };
    }
    _mm_sfence();
    tail.copy_from_slice(from_tail);
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_length_is_copied_to_any_alignment() {
        let from: Vec<_> = (1..=255).collect();
        for (start, len) in (0..33).flat_map(|start| [0, 1, 31, 32, 33, 64, 199].map(|len| (start, len))) {
            let mut into = [0; 256];
            super::copy_past_caches(&mut into[start..][..len], &from[3..][..len]);
            assert_eq!(into[..], [&vec![0; start], &from[3..][..len], &vec![0; 256 - start - len]].concat());
        }
    }
}
