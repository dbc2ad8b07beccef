"""Random draws from recorded samples that are held in memory."""
