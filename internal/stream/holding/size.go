package holding

import "encoding/json"

// sampleSize is how many objects of each informer Size encodes.
const sampleSize = 8

// Size returns how many objects the informers hold, and an estimate of their bytes as JSON.
func (h *Holding) Size() (objects, bytes int) {
	h.mu.Lock()
	informers := h.informers
	h.mu.Unlock()
	for _, informer := range informers {
		stored := informer.Store().List() // In no order, so the first are a fair sample.
		sample, sampled := stored[:min(len(stored), sampleSize)], 0
		for _, obj := range sample {
			text, _ := json.Marshal(obj) // One that cannot be encoded counts as empty.
			sampled += len(text)
		}
		objects, bytes = objects+len(stored), bytes+sampled*len(stored)/max(len(sample), 1)
	}
	return objects, bytes
}
