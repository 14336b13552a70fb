//! Copies that go straight to memory, without first reading what they overwrite.

/// As `copy_from_slice`, but on x86-64 the result bypasses the caches.
///
/// A source that another core uses too `is_shared`. Its lines then do not stay in this core's caches, from which its
/// next writer would have to take them. Between an EPYC's chiplets, that triples the write's time.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn copy_past_caches(into: &mut [u8], from: &[u8], is_shared: bool) {
    assert_eq!(into.len(), from.len());
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has these instructions.
        return unsafe { copy_avx(into, from, is_shared) };
    }
    into.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn copy_avx(into: &mut [u8], from: &[u8], is_shared: bool) {
    use std::arch::x86_64::{__m128i, __m256i, _mm_sfence, _mm256_set_m128i, _mm256_stream_si256};

    let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m256i>(into);
    let (from_head, rest) = from.split_at(head.len());
    let (from_body, from_tail) = rest.as_chunks::<32>();
    head.copy_from_slice(from_head);
    if is_shared && let Ok(aligned) = bytemuck::try_cast_slice::<_, [__m128i; 2]>(from_body) {
        for (into, from) in body.iter_mut().zip(aligned) {
            let (low, high);
            // SAFETY: both are aligned, and nothing touches `into` before the fence. The intrinsic for these loads has
            // the SSE encoding, which is forty times slower among AVX instructions.
            unsafe {
                std::arch::asm!(
                    "vmovntdqa {low}, [{from}]",
                    "vmovntdqa {high}, [{from} + 16]",
                    from = in(reg) from,
                    low = out(xmm_reg) low,
                    high = out(xmm_reg) high,
                    options(pure, readonly, nostack, preserves_flags),
                );
                _mm256_stream_si256(into, _mm256_set_m128i(high, low));
            }
        }
    } else {
        for (into, from) in body.iter_mut().zip(from_body) {
            // SAFETY: `into` is aligned and ours, and nothing touches it before the fence.
            unsafe { _mm256_stream_si256(into, bytemuck::cast(*from)) };
        }
    }
    _mm_sfence();
    tail.copy_from_slice(from_tail);
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_length_is_copied_from_and_to_any_alignment() {
        let from: Vec<_> = (1..=255).collect();
        for (start, len) in (0..33).flat_map(|start| [0, 1, 31, 32, 33, 64, 199].map(|len| (start, len))) {
            for (skip, is_shared) in (0..16).flat_map(|skip| [(skip, false), (skip, true)]) {
                let (mut into, from) = ([0; 256], &from[skip..][..len]);
                super::copy_past_caches(&mut into[start..][..len], from, is_shared);
                assert_eq!(into[..], [&vec![0; start], from, &vec![0; 256 - start - len]].concat());
            }
        }
    }
}
